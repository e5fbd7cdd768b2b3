//! A second process, which warns if the program does not load the plug-in.
//!
//! The plug-in creates a file, the receipt, when it is loaded. The watcher's input is a pipe that ends
//! when the program does.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::terminal;

/// llama.cpp loads its backends before it reads a model, so by now it has done that or never will.
const PATIENCE: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// The watcher's first argument. As a subcommand it would show in completions.
const WATCH: &str = "--watch-load";

pub struct Watcher {
    process: Child,
    pub receipt: PathBuf,
}

impl Watcher {
    /// The watcher is in a process group of its own, so that it outlives a Ctrl-C and cleans up.
    pub fn start(program: &Path) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let receipt = folder.path().join("loaded");
        let mut command = Command::new(env::current_exe()?);
        command.arg(WATCH).args([program, &receipt]).stdin(Stdio::piped()).stdout(Stdio::null());
        let process = spawn_apart(&mut command)?;
        drop(folder.keep());
        Ok(Self { process, receipt })
    }

    /// Tells the watcher that the program has ended. Of one that did not start, it says nothing.
    pub fn finish(mut self, has_started: bool) -> io::Result<()> {
        if !has_started {
            File::create(&self.receipt)?;
        }
        drop(self.process.stdin.take());
        self.process.wait().map(drop)
    }
}

/// The program takes this process over. So it must inherit the pipe, and no child, which it would either
/// wait for or leave a zombie.
#[cfg(unix)]
fn spawn_apart(command: &mut Command) -> io::Result<Child> {
    use std::os::unix::process::CommandExt;

    // SAFETY: both calls are async-signal-safe, and the process that makes them has one thread.
    unsafe {
        command.process_group(0).pre_exec(|| match libc::fork() {
            0 => Ok(()),
            -1 => Err(io::Error::last_os_error()),
            _ => libc::_exit(0),
        });
    }
    let mut child = command.spawn()?;
    // `wait` would close the pipe.
    let pipe = child.stdin.take().expect("the watcher's input is piped");
    child.wait()?;
    rustix::io::fcntl_setfd(&pipe, rustix::io::FdFlags::empty())?;
    child.stdin = Some(pipe);
    Ok(child)
}

#[cfg(windows)]
fn spawn_apart(command: &mut Command) -> io::Result<Child> {
    use std::os::windows::process::CommandExt;

    command.creation_flags(windows_sys::Win32::System::Threading::CREATE_NEW_PROCESS_GROUP).spawn()
}

/// Does the watcher's work, if this process is a watcher.
pub fn run_if_asked() -> Option<io::Result<()>> {
    let words: [OsString; 4] = Vec::from_iter(env::args_os()).try_into().ok()?;
    let [_, flag, program, receipt] = words;
    (flag == WATCH).then(|| watch(program.as_ref(), receipt.as_ref()))
}

fn watch(program: &Path, receipt: &Path) -> io::Result<()> {
    let started = Instant::now();
    let input = thread::Builder::new().spawn(|| io::copy(&mut io::stdin(), &mut io::sink()))?;
    while !receipt.exists() && !input.is_finished() && started.elapsed() < PATIENCE {
        thread::sleep(POLL_INTERVAL);
    }
    if fs::remove_file(receipt).is_err() {
        warn_not_loaded(program, input.is_finished());
    }
    receipt.parent().map_or(Ok(()), fs::remove_dir)
}

fn warn_not_loaded(program: &Path, has_ended: bool) {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    let cause = if name.to_lowercase().contains("ollama") {
        "Ollama replaces GGML_BACKEND_PATH with its own"
    } else {
        "it never asked ggml for plug-ins. Static builds, koboldcpp and llama-cpp-python do not, and \
         other builds without GGML_BACKEND_DL do only with -ot"
    };
    let effect = match has_ended {
        true => ". Unless it ended before it came to a model, hostpin did nothing for it",
        false => ", so hostpin does nothing for it",
    };
    terminal::warn_of(
        &format!("{name} has not loaded the plug-in{effect}: {cause}."),
        "Use llama.cpp's own release for CUDA or ROCm, or build it with -DGGML_BACKEND_DL=ON.",
    );
}
