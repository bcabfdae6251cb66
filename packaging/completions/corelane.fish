# Asks the installed binary on first use, so it knows every flag of that version.
corelane completions fish | source
