# shellcheck shell=bash
# Asks the installed binary on first use, so it knows every flag of that version.
eval "$(corelane completions bash)"
