//! Builds the kernels for the CPU, so that a simulator runs the same source as a GPU.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=src/kernel/cpu.c");
    println!("cargo::rerun-if-changed=src/kernel/kernels.c");
    println!("cargo::rustc-check-cfg=cfg(cpu_kernels)");
    // Miri cannot call C.
    if env::var_os("CARGO_CFG_MIRI").is_some() {
        return;
    }
    let mut build = cc::Build::new();
    // Nothing but the simulator needs a C compiler, so the crate builds without one.
    match build.file("src/kernel/cpu.c").cargo_warnings(false).try_compile("hostpin_cpu_kernels") {
        Ok(()) => println!("cargo::rustc-cfg=cpu_kernels"),
        Err(error) => println!("cargo::warning=the simulator will run no kernels: {error}"),
    }
}
