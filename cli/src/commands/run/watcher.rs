//! A second process, which warns if the program does not load the plug-in.
//!
//! The plug-in creates a file, the receipt, when it is loaded. The watcher's input is a pipe that ends
//! when the program does.

use std::{
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::Result;

use crate::terminal;

/// llama.cpp loads its backends before it reads a model, so by now it has done that or never will.
const PATIENCE: Duration = Duration::from_secs(15);
const RECEIPT: &str = "loaded";

#[derive(clap::Args)]
pub struct Args {
    program: PathBuf,
    /// The receipt's folder, which the watcher removes when it holds nothing else.
    folder: PathBuf,
}

pub struct Watcher {
    process: Child,
    pub receipt: PathBuf,
}

impl Watcher {
    /// The watcher is in a process group of its own, so that it outlives a Ctrl-C and cleans up.
    pub fn start(program: &Path) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut command = Command::new(env::current_exe()?);
        command.args(["watch-load", "--"]).args([program, folder.path()]);
        command.stdin(Stdio::piped()).stdout(Stdio::null());
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        #[cfg(windows)]
        std::os::windows::process::CommandExt::creation_flags(
            &mut command,
            windows_sys::Win32::System::Threading::CREATE_NEW_PROCESS_GROUP,
        );
        let process = command.spawn()?;
        // The program takes over this process, and must hold the pipe open.
        #[cfg(unix)]
        if let Some(pipe) = &process.stdin {
            rustix::io::fcntl_setfd(pipe, rustix::io::FdFlags::empty())?;
        }
        Ok(Self { process, receipt: folder.keep().join(RECEIPT) })
    }

    /// Waits for the watcher. It says nothing of a program that did not start.
    pub fn finish(mut self, has_started: bool) -> io::Result<()> {
        if !has_started {
            File::create(&self.receipt)?;
        }
        self.process.wait().map(drop)
    }
}

/// The watcher's own work.
pub fn run(Args { program, folder }: &Args) -> Result<()> {
    let (is_running, end) = mpsc::channel::<()>();
    thread::Builder::new().spawn(move || {
        let _is_running = is_running;
        io::copy(&mut io::stdin(), &mut io::sink())
    })?;
    let has_ended = end.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Disconnected);
    let receipt = folder.join(RECEIPT);
    if !receipt.exists() {
        warn_not_loaded(program, has_ended);
    }
    // The program does not expect this child, and would leave it a zombie.
    let _ = end.recv();
    let _ = fs::remove_file(receipt);
    // A cleaner of the temporary folder may have been first.
    let _ = fs::remove_dir(folder);
    Ok(())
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
