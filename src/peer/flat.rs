//! What every FlatBuffers codec here shares.

use bytes::Bytes;
use flatbuffers::{
    FlatBufferBuilder, Follow, ForwardsUOffset, InvalidFlatbuffer, Vector, Verifiable,
    VerifierOptions, WIPOffset,
};

use crate::metadata::TooOld;

pub type Builder = FlatBufferBuilder<'static>;

#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error("not a valid FlatBuffer: {}", .0.to_string().trim_end())]
    Layout(#[from] InvalidFlatbuffer),
    #[error("it holds an invalid {0}")]
    Value(&'static str),
    #[error(transparent)]
    Level(#[from] TooOld),
}

/// Verifies `bytes` and returns their root table.
pub fn read<'a, T>(bytes: &'a [u8]) -> Result<T::Inner, Malformed>
where
    T: Follow<'a> + Verifiable + 'a,
{
    // Offsets may share a target, so a small buffer could otherwise decode to a huge value.
    let options = VerifierOptions {
        max_tables: bytes.len(),
        max_apparent_size: 16 * bytes.len(),
        ..VerifierOptions::default()
    };
    Ok(flatbuffers::root_with_opts::<T>(&options, bytes)?)
}

/// Builds a buffer whose root is the table that `root` writes.
pub fn write<T>(root: impl FnOnce(&mut Builder) -> WIPOffset<T>) -> Bytes {
    let mut builder = Builder::new();
    let root = root(&mut builder);
    builder.finish_minimal(root);
    let (buffer, start) = builder.collapse();
    Bytes::from(buffer).slice(start..)
}

/// Writes a vector of bytes with one copy. `create_vector` goes byte by byte unless it is optimised.
pub fn bytes(builder: &mut Builder, bytes: &[u8]) -> WIPOffset<Vector<'static, u8>> {
    WIPOffset::new(builder.create_byte_string(bytes).value())
}

/// Writes a vector with one table for each item.
pub fn tables<I, T: 'static>(
    builder: &mut Builder,
    items: impl IntoIterator<Item = I>,
    mut table: impl FnMut(&mut Builder, I) -> WIPOffset<T>,
) -> WIPOffset<Vector<'static, ForwardsUOffset<T>>> {
    let offsets: Vec<_> = items.into_iter().map(|item| table(builder, item)).collect();
    builder.create_vector(&offsets)
}

/// Writes a table of the caller's `fb` module, as `body!(builder, Name(args))`, and
/// gives it as the tag and value of that module's `Body` union.
macro_rules! body {
    ($builder:expr, $name:ident($args:expr)) => {{
        let args = $args;
        (fb::Body::$name, fb::$name::create($builder, &args).as_union_value())
    }};
}
pub(crate) use body;

/// Defines the codec for a list of brokers' stored versions. It is a macro because two schemas
/// declare `StoredVersion`, and each has its own generated type in the caller's `fb` module.
macro_rules! stored_versions_codec {
    () => {
        fn write_stored_versions(
            b: &mut Builder,
            versions: &BTreeMap<NodeId, u64>,
        ) -> WIPOffset<Vector<'static, fb::StoredVersion>> {
            let each = versions.iter().map(|(node, &at)| fb::StoredVersion::new(at, node.0));
            b.create_vector_from_iter(each)
        }

        fn read_stored_versions(all: Vector<fb::StoredVersion>) -> BTreeMap<NodeId, u64> {
            all.iter().map(|it| (NodeId(it.node()), it.version())).collect()
        }
    };
}
pub(crate) use stored_versions_codec;
