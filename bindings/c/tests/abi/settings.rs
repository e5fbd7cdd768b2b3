//! C and Python cannot derive their settings from `Config`, so this keeps the names from drifting.

use expert_memory::Config;

/// The public fields of `Config`, with those of `swaps` as the bindings spell them.
fn settings() -> Vec<String> {
    let mut names = Vec::new();
    let mut parent = "";
    let printed = format!("{:#?}", Config::default());
    for line in printed.lines() {
        let Some((name, _)) = line.trim().split_once(':') else { continue };
        let is_nested = line.starts_with("        ");
        if !is_nested {
            parent = name;
        }
        match (parent, is_nested) {
            ("swaps", true) if name == "per_round" => names.push(format!("swaps_{name}")),
            ("swaps", true) => names.push(format!("swap_{name}")),
            ("swaps" | "is_rehearsal", _) | (_, true) => {}
            _ => names.push(name.into()),
        }
    }
    assert!(["ram_budget", "swap_margin"].iter().all(|name| names.contains(&name.to_string())));
    names
}

#[test]
fn c_and_python_have_every_setting_under_its_own_name() {
    let header = include_str!("../../include/hostpin.h");
    let python = include_str!("../../../python/python/hostpin/_settings.py");
    for name in settings() {
        let flag = name.to_uppercase();
        let in_c = [
            format!(" {name};"),
            format!("*{name};"),
            format!("HOSTPIN_CONFIG_{flag} "),
            format!("HOSTPIN_CONFIG_NO_{flag} "),
        ];
        assert!(in_c.iter().any(|spelling| header.contains(spelling)), "hostpin.h lacks {name}");
        assert!(python.contains(&format!("    {name}: ")), "_settings.py lacks {name}");
    }
}
