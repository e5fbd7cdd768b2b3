//! Running a program in our place: it has our input, output and signals, and its status is ours.

use std::{io, process::Command};

/// Returns only if the program does not start. A parent that stayed would have to pass signals on, and
/// one that is sent to the process group would then arrive twice. llama.cpp ends at once at the second.
#[cfg(unix)]
pub fn run(mut command: Command) -> io::Result<i32> {
    Err(std::os::unix::process::CommandExt::exec(&mut command))
}

/// Returns the program's status. The program does not outlive this process.
#[cfg(windows)]
pub fn run(mut command: Command) -> io::Result<i32> {
    use std::{os::windows::io::AsRawHandle, ptr};

    use windows_sys::{
        Win32::System::{
            Console::SetConsoleCtrlHandler,
            JobObjects::{
                AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
                JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation,
                SetInformationJobObject,
            },
        },
        core::BOOL,
    };

    /// The console tells the program of Ctrl-C too. Unlike ignoring it, a handler is not inherited.
    extern "system" fn keep_running(_event: u32) -> BOOL {
        1
    }
    // SAFETY: the handler lives as long as the process.
    unsafe { SetConsoleCtrlHandler(Some(keep_running), 1) };
    let mut child = command.spawn()?;
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
    // SAFETY: the limits are of that class and size, and the child is live. The job's handle is closed
    // when this process ends. If a call fails, the program only outlives a hostpin that is killed.
    unsafe {
        let job = CreateJobObjectW(ptr::null(), ptr::null());
        let (class, len) = (JobObjectExtendedLimitInformation, size_of_val(&limits) as u32);
        SetInformationJobObject(job, class, (&raw const limits).cast(), len);
        AssignProcessToJobObject(job, child.as_raw_handle());
    }
    Ok(child.wait()?.code().unwrap_or(1))
}
