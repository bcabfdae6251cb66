//! The files that a package installs beside the binary.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use clap::CommandFactory;
use corelane::cli::Cli;

use crate::support::corelane;
use crate::{Outcome, contents};

const PACKAGING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging");

#[test]
fn the_man_pages_are_current() {
    let (committed, fresh) = (Path::new(PACKAGING).join("man"), tempfile::tempdir().unwrap());
    clap_mangen::generate_to(Cli::command(), &fresh).unwrap();
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::remove_dir_all(&committed).unwrap();
        fs::create_dir(&committed).unwrap();
        clap_mangen::generate_to(Cli::command(), &committed).unwrap();
    }
    let pages = |directory| {
        let files = contents(directory).into_iter();
        files.map(|(path, text)| (path.file_name().unwrap().to_owned(), text)).collect::<Vec<_>>()
    };
    assert!(
        pages(&committed) == pages(fresh.path()),
        "packaging/man is stale: run UPDATE_DOCS=1 cargo test --test operator man_pages"
    );
}

#[test]
fn the_sample_settings_pass_without_a_warning() {
    for sample in ["server.properties", "docker/server.properties"] {
        let path = format!("{PACKAGING}/{sample}");
        let outcome = Outcome::of(corelane(&["serve", "--check", &path]).env_clear());
        assert_eq!(outcome.stderr, "");
        assert!(outcome.success().contains("log.dirs=/var/lib/corelane\n"));
    }
}

#[test]
fn installing_over_an_older_package_makes_the_files_for_passwords_private() {
    let root = tempfile::tempdir().unwrap();
    // Stand-ins, since the group does not exist here and dpkg may not.
    let script = r#"cd "$DPKG_ROOT"; mkdir -p etc/corelane etc/default
        install -m 644 /dev/null etc/corelane/server.properties
        install -m 644 /dev/null etc/default/corelane
        chgrp() { echo "$1"; }; dpkg-statoverride() { false; }
        source "$0" configure 0.1.0
        stat -c %a etc/corelane/server.properties etc/default/corelane"#;
    let mut bash = Command::new("bash");
    bash.args(["-c", script, &format!("{PACKAGING}/debian/postinst")]);
    let outcome = Outcome::of(bash.env("DPKG_ROOT", root.path()));
    assert_eq!(outcome.success(), "corelane\nroot\n640\n600\n");
}

#[test]
fn bash_completes_a_flag_through_the_installed_file() {
    let binaries = Path::new(env!("CARGO_BIN_EXE_corelane")).parent().unwrap();
    let script = r#"PATH=$2:$PATH; source "$1/completions/corelane.bash"
        COMP_WORDS=(corelane tune --pro) COMP_CWORD=2
        _corelane corelane --pro tune; echo "${COMPREPLY[@]}""#;
    let mut bash = Command::new("bash");
    bash.args(["-c", script, "bash", PACKAGING]).arg(binaries);
    assert_eq!(Outcome::of(&mut bash).success(), "--profile\n");
}
