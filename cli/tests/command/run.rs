//! `hostpin run` in a program's place on Unix. Its flags are tested with llama.cpp, beside the plug-in.

use std::{
    io::{BufRead, BufReader, Read},
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Child, Stdio},
};

use super::*;

/// Runs a shell script, with an empty file for the plug-in.
fn script(folder: &Folder, text: &str) -> Command {
    folder.write("libggml_hostpin.so", "");
    let mut command = folder.command("run -- sh -c");
    command.arg(text).env("GGML_BACKEND_PATH", folder.path().join("libggml_hostpin.so"));
    command
}

/// Starts a script that waits for its input once it has printed a line.
fn waiting(folder: &Folder, traps: &str) -> (Child, impl Read + use<>) {
    let mut command = script(folder, &format!("{traps} echo ready; read line"));
    // `nohup` and a shell's `&` ignore these, and a script cannot trap what it inherits as ignored.
    // SAFETY: `signal` may be called between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGHUP, libc::SIG_DFL);
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    };
    let mut child =
        command.stderr(Stdio::null()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap());
    output.read_line(&mut String::new()).unwrap();
    (child, output)
}

fn signal(child: &Child, name: &str) {
    Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]).assert().success();
}

#[test]
fn arguments_input_output_and_the_status_pass_through() {
    let folder = Folder::new();
    let mut command =
        script(&folder, r#"cat; printf '[%s]' "$@"; touch "$HOSTPIN_RECEIPT"; exit 7"#);
    command.args(["sh", "a b", "--json", "-v", "", "é"]);
    let run = assert_cmd::Command::from_std(command).write_stdin("input ").assert();
    run.code(7).stdout("input [a b][--json][-v][][é]").stderr("");
    assert_eq!(folder.files(), 3);
}

#[test]
fn a_setting_in_config_ini_is_the_users_own() {
    let overrides_with = |config: &str| {
        let folder = Folder::new();
        std::fs::create_dir(folder.path().join("llama.cpp")).unwrap();
        folder.write("llama.cpp/config.ini", config);
        let mut command = script(&folder, r#"printf %s "$LLAMA_ARG_OVERRIDE_TENSOR""#);
        command.env("XDG_CONFIG_HOME", folder.path()).env("HOSTPIN_BACKEND", "host");
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    for (config, expected) in [
        ("; ngl = 9\n[a-model]\nngl = 9\n", "ffn_.*exps=CPU"),
        ("version = 1\n", "ffn_.*exps=CPU"),
        ("ngl = 99\n[*]\nngl = 9\n", "ffn_.*exps=CPU"),
        ("[*]\r\nn-gpu-layers=9 # for now\r\n", "^$=CPU"),
        ("[default]\not = exps=CPU", ""),
        ("LLAMA_ARG_N_CPU_MOE = 30\n", "^$=CPU"),
    ] {
        assert_eq!(overrides_with(config), expected, "{config}");
    }
}

#[test]
fn a_program_that_never_loads_the_plugin_is_named_with_the_remedy() {
    let run = script(&Folder::new(), "true").assert().success();
    assert_has(
        &stderr(&run),
        &["sh has not loaded the plug-in", "Static builds", "GGML_BACKEND_DL=ON"],
    );
}

#[test]
fn signals_reach_the_program_and_its_death_by_one_is_ours() {
    let folder = Folder::new();
    for name in ["INT", "TERM", "HUP", "USR1"] {
        let (mut child, _output) = waiting(&folder, &format!("trap 'exit 9' {name};"));
        let _input = child.stdin.take();
        signal(&child, name);
        assert_eq!(child.wait().unwrap().code(), Some(9), "{name}");
    }
    assert_eq!(script(&folder, "kill -TERM $$").output().unwrap().status.signal(), Some(15));
}

/// llama.cpp ends at once at a second signal, so no other process may pass on one that the group got.
#[test]
fn the_program_is_the_process_that_was_started() {
    let folder = Folder::new();
    let mut command = script(&folder, r#"touch "$HOSTPIN_RECEIPT"; printf $$"#);
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let id = child.id().to_string();
    assert_eq!(child.wait_with_output().unwrap().stdout, id.as_bytes());
}

#[test]
#[cfg(target_os = "linux")]
fn the_program_inherits_no_child() {
    let list = r#"read children </proc/$$/task/$$/children; echo "[$children]""#;
    script(&Folder::new(), list).assert().stdout("[]\n");
}

#[test]
fn a_server_that_a_script_leaves_running_keeps_no_output_open() {
    let folder = Folder::new();
    let start = r#"touch "$HOSTPIN_RECEIPT"; mkfifo stop; cat stop >/dev/null 2>&1 &"#;
    script(&folder, start).assert().success();
    folder.write("stop", "");
}

#[test]
fn a_program_that_only_prints_its_version_draws_no_warning() {
    let folder = Folder::new();
    script(&folder, "true").args(["sh", "--version"]).assert().success().stderr("");
}

#[test]
fn a_program_that_cannot_start_draws_only_that_error() {
    let folder = Folder::new();
    folder.write("broken", "#!/no/such/interpreter\n");
    let executable = std::os::unix::fs::PermissionsExt::from_mode(0o755);
    fs::set_permissions(folder.path().join("broken"), executable).unwrap();
    let mut command = folder.command("run -- ./broken");
    let run = command.env("GGML_BACKEND_PATH", "libggml_hostpin.so").assert().code(1);
    assert!(stderr(&run).starts_with("error: running"), "{}", stderr(&run));
    assert_eq!(folder.files(), 3);
}

#[test]
fn the_program_does_not_outlive_a_command_that_is_killed() {
    let folder = Folder::new();
    let (mut child, mut output) = waiting(&folder, "");
    let _input = child.stdin.take();
    signal(&child, "KILL");
    child.wait().unwrap();
    assert_eq!(output.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_missing_program_and_another_plugin_are_errors() {
    let folder = Folder::new();
    assert_has(
        &folder.fails("run -- no-such-llama -m x", 1),
        &["running no-such-llama", "./llama"],
    );
    let run = script(&folder, "true").env("GGML_BACKEND_PATH", "libggml-other.so").assert().code(1);
    assert_has(&stderr(&run), &["libggml-other.so", "loads only one"]);
}
