//! Metadata at the sizes that large installations have.
