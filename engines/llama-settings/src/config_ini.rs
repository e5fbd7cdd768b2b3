//! llama.cpp's `config.ini`, whose settings its variables and flags override.

use std::{env, fs, path::PathBuf};

/// The keys and values that apply to every program, with later ones overriding earlier ones.
pub fn read() -> Vec<(String, String)> {
    let files = folders().into_iter().flatten().map(|it| it.join("llama.cpp/config.ini"));
    files.flat_map(fs::read).flat_map(|bytes| parse(&String::from_utf8_lossy(&bytes))).collect()
}

/// The system's and the user's.
fn folders() -> [Option<PathBuf>; 2] {
    let named = |variable| env::var_os(variable).filter(|it| !it.is_empty()).map(PathBuf::from);
    if cfg!(windows) {
        return [named("PROGRAMDATA"), named("APPDATA")];
    }
    let home = || Some(env::home_dir()?.join(".config"));
    [Some("/etc".into()), named("XDG_CONFIG_HOME").or_else(home)]
}

/// In llama.cpp's dialect a comment may begin anywhere, and nothing is quoted. It applies the section
/// `*`, and then `default`, which is also where a file begins. Other sections are a router's models.
fn parse(text: &str) -> Vec<(String, String)> {
    let (mut section, mut global, mut default) = ("default", Vec::new(), Vec::new());
    for line in text.split(['\r', '\n']) {
        let line = line.split([';', '#']).next().unwrap_or_default().trim();
        if let Some(name) = line.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
            section = name.trim();
        } else if let Some((key, value)) = line.split_once('=') {
            let setting = (key.trim().to_owned(), value.trim().to_owned());
            match section {
                "*" => global.push(setting),
                "default" => default.push(setting),
                _ => {}
            }
        }
    }
    global.extend(default);
    global
}
