//! `hostpin run` as a parent process on Windows.

use std::{
    io::{BufRead, BufReader, Read},
    process::Stdio,
};

use super::*;

/// Runs the lines of a batch file, with an empty file for the plug-in.
fn script(folder: &Folder, lines: &[&str]) -> Command {
    folder.write("ggml_hostpin.dll", "");
    folder.write("script.cmd", format!("@echo off\r\n{}\r\n", lines.join("\r\n")));
    let mut command = folder.command("run -- cmd /c script.cmd");
    command.env("GGML_BACKEND_PATH", folder.path().join("ggml_hostpin.dll"));
    command
}

#[test]
fn arguments_input_output_and_a_status_of_32_bits_pass_through() {
    let folder = Folder::new();
    let lines =
        ["set /p line=", "echo %line% [%~1][%~2]", r#"echo > "%HOSTPIN_RECEIPT%""#, "exit 70000"];
    let mut command = script(&folder, &lines);
    command.args(["a b", "--json"]);
    let run = assert_cmd::Command::from_std(command).write_stdin("input\r\n").assert();
    run.code(70_000).stdout("input [a b][--json]\r\n").stderr("");
}

#[test]
fn a_setting_in_config_ini_is_the_users_own() {
    let overrides_with = |config: &str| {
        let folder = Folder::new();
        fs::create_dir(folder.path().join("llama.cpp")).unwrap();
        folder.write("llama.cpp/config.ini", config);
        let mut command = script(&folder, &["echo [%LLAMA_ARG_OVERRIDE_TENSOR%]"]);
        command.env("APPDATA", folder.path()).env("HOSTPIN_BACKEND", "host");
        stdout(&command.assert().success())
    };
    assert_eq!(overrides_with("[*]\r\nseed = 1\r\n"), "[ffn_.*exps=CPU]\r\n");
    assert_eq!(overrides_with("[*]\r\not = exps=CPU\r\n"), "[]\r\n");
}

#[test]
fn a_program_that_never_loads_the_plugin_is_named() {
    let run = script(&Folder::new(), &[]).assert().success();
    assert_has(&stderr(&run), &["cmd.exe has not loaded the plug-in"]);
}

#[test]
fn the_program_does_not_outlive_a_command_that_is_killed() {
    let folder = Folder::new();
    let mut command = script(&folder, &["echo ready", "set /p line="]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap());
    output.read_line(&mut String::new()).unwrap();
    let _input = child.stdin.take();
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(output.read(&mut [0]).unwrap(), 0);
}
