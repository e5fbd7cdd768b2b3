//! The Windows build, run on Linux. Wine shows that calls link and run, not how Windows behaves.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Result, ensure};

use crate::shell::{command, lacks_target, output, target, works};

pub const TARGET: &str = "x86_64-pc-windows-gnu";
const GCC: &str = "x86_64-w64-mingw32-gcc";

/// Rust's standard library imports this one function from a DLL that Wine 8 does not have.
const BCRYPTPRIMITIVES: &str = "
#include <windows.h>
BOOLEAN WINAPI SystemFunction036(PVOID, ULONG);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T len) {
    return SystemFunction036(data, (ULONG)len);
}
";

/// Why the Windows build cannot be made and run here.
pub fn missing() -> Option<String> {
    let absent = ["wine", GCC].into_iter().find(|tool| !works(command(tool).arg("--version")));
    absent.map(|tool| format!("needs {tool}")).or_else(|| lacks_target(TARGET))
}

fn prefix() -> PathBuf {
    target().join("wine")
}

/// Makes `command` and its children use our own prefix.
pub fn inside(command: &mut Command) -> &mut Command {
    command
        .env("WINEPREFIX", prefix())
        .env("WINEDEBUG", "-all")
        .env("WINEDLLOVERRIDES", "mscoree,mshtml=")
        .env("CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER", "wine")
}

/// Creates the prefix, once, and keeps Wine running between the programs that follow, and through their
/// builds. A program that starts while Wine is ending fails with "Connection reset by peer".
pub fn prepare() -> Result<()> {
    fs::create_dir_all(prefix())?;
    // This fails if a server is running already. Its processes must not inherit a pipe of ours.
    works(inside(&mut command("wineserver")).arg("--persistent=300"));
    ensure!(works(inside(&mut command("wine")).arg("wineboot")), "Wine does not start");
    let dll = prefix().join("drive_c/windows/system32/bcryptprimitives.dll");
    if !dll.exists() {
        let source = prefix().join("bcryptprimitives.c");
        fs::write(&source, BCRYPTPRIMITIVES)?;
        output(command(GCC).arg("-shared").arg(source).args(["-ladvapi32", "-o"]).arg(dll))?;
    }
    Ok(())
}
