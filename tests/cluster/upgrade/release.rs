//! The first release, built from this repository's history.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

const COMMIT: &str = "d15cde5c7075493ed3ab2725f0ff16f103fdaaed";
const NAME: &str = "corelane-d15cde5";

/// `CORELANE_FIRST_RELEASE` may name a binary of that commit, which spares the build.
pub static FIRST_RELEASE: LazyLock<PathBuf> =
    LazyLock::new(|| env::var_os("CORELANE_FIRST_RELEASE").map_or_else(build, PathBuf::from));

fn build() -> PathBuf {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let target = scratch.parent().unwrap();
    let binary = target.join("debug/examples").join(NAME);
    if binary.exists() {
        return binary;
    }
    let (source, archive) = (scratch.join(NAME), scratch.join(format!("{NAME}.tar")));
    fs::create_dir_all(source.join("examples")).unwrap();
    let mut git = Command::new("git");
    git.current_dir(env!("CARGO_MANIFEST_DIR")).args(["archive", COMMIT, "--output"]).arg(&archive);
    run(&mut git, "it needs the repository's history, which `git fetch --unshallow` gets");
    run(Command::new("tar").current_dir(&source).arg("-xf").arg(&archive), "it cannot be unpacked");

    // As an example it gets the dependencies' features that tests have, so those are not built
    // again, and it does not replace this release's binary. Nor does its library, by its profile.
    fs::copy(source.join("src/main.rs"), source.join(format!("examples/{NAME}.rs"))).unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(&source).args(["build", "--locked", "--example", NAME]);
    for setting in ["debug=false", "incremental=false"] {
        cargo.arg("--config").arg(format!("profile.dev.package.corelane.{setting}"));
    }
    // Cargo gave this test variables by which some build scripts would think themselves stale.
    for (key, _) in env::vars_os() {
        let is_about_test =
            |key: &str| key.starts_with("CARGO_PKG") || key.starts_with("CARGO_MANIFEST");
        if key.to_str().is_some_and(is_about_test) {
            cargo.env_remove(key);
        }
    }
    run(cargo.arg("--target-dir").arg(target), "it does not compile");
    binary
}

fn run(command: &mut Command, fault: &str) {
    let output = command.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "cannot build release {COMMIT}: {fault}\n{errors}");
}
