//! The command where the system starts only a few threads.

use std::{
    io,
    os::unix::{fs::chown, process::CommandExt},
    process,
};

use super::*;

/// Runs the command with `RLIMIT_NPROC` set to `limit`.
///
/// The limit counts all threads of a user, and does not bind root. So root runs a copy of the
/// command as a user who has no other process. For anyone else, no thread starts at all.
fn run_with_limit(folder: &Folder, args: &str, limit: u8) -> Assert {
    let mut command = Command::new(folder.path().join("hostpin"));
    command.args(args.split_whitespace()).current_dir(folder.path()).env("TMPDIR", folder.path());
    // SAFETY: the call has no preconditions.
    if unsafe { libc::geteuid() } == 0 {
        let unused_id = 40_000 + process::id() % 20_000;
        chown(folder.path(), Some(unused_id), None).unwrap();
        command.uid(unused_id);
    }
    let limit = libc::rlimit { rlim_cur: limit.into(), rlim_max: limit.into() };
    // SAFETY: the child makes one system call, with a valid struct.
    unsafe {
        command.pre_exec(move || match libc::setrlimit(libc::RLIMIT_NPROC, &limit) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        });
    }
    command.assert()
}

#[test]
fn a_thread_that_cannot_start_means_fewer_threads_or_an_error_and_never_a_panic() {
    let folder = Folder::new();
    // By another process, since a file that a test's child holds open for writing cannot be run.
    Command::new("cp").arg(env!("CARGO_BIN_EXE_hostpin")).arg(folder.path()).assert().success();
    Command::new("chmod").args(["-R", "a+rX"]).arg(folder.path()).assert().success();

    let mut refusals = 0;
    for args in [
        "replay model.safetensors trace.jsonl --backend sim --verify --vram-budget 99KiB",
        "replay model.safetensors trace.jsonl --backend sim --verify --captured",
        "plan model.safetensors --trace trace.jsonl --vram 2GiB",
        "bench --model model.safetensors --backend sim --only load --repeats 1 --threads 3",
        "synthesize new.safetensors --size 1 --force",
    ] {
        for limit in 1..=6 {
            let run = run_with_limit(&folder, args, limit);
            let (status, errors) = (run.get_output().status.code(), stderr(&run));
            let context = format!("`{args}` with {limit} threads ended with {status:?}:\n{errors}");
            assert!(!errors.contains("panicked"), "{context}");
            if status != Some(0) {
                assert!(status == Some(1) && errors.contains("thread"), "{context}");
                refusals += 1;
            }
        }
    }
    assert!(refusals > 0, "this system does not enforce RLIMIT_NPROC");
}
