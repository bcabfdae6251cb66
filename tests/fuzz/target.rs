//! Gives libFuzzer's inputs to the check that `CORELANE_FUZZ` names.
#![no_main]

mod checks;

use std::sync::LazyLock;

use checks::{Check, Input};

static CHECK: LazyLock<Check> =
    LazyLock::new(|| checks::named(&std::env::var("CORELANE_FUZZ").unwrap_or_default()));

libfuzzer_sys::fuzz_target!(
    init: {
        // Samples are built on first use, which must not count as some input's coverage.
        CHECK(&mut Input::new(&[]));
    },
    |bytes: &[u8]| {
        CHECK(&mut Input::new(bytes));
    }
);
