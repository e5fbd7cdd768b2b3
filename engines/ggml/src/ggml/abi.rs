//! The ABI check: what `sys` declares, put to a C compiler as assertions about ggml's own headers.
//! `.ci/llama` fetches the headers and runs it.

use std::{
    env,
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

use super::sys;

pub struct Declared {
    pub constants: Vec<(&'static str, i64)>,
    pub records: Vec<Record>,
    /// Each function's name and Rust type.
    pub functions: Vec<(&'static str, &'static str)>,
}

pub struct Record {
    pub name: &'static str,
    pub size: usize,
    pub fields: Vec<Field>,
}

pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    pub rust_type: &'static str,
}

const PRELUDE: &str = "
#include <stddef.h>
#include \"ggml-backend-impl.h\"
#include \"ggml-impl.h\"
#define SAME(a, b) __builtin_types_compatible_p(typeof(a), typeof(b))
";

/// The struct that a declared one stands for, and whether `version` has it.
fn c_struct(name: &str, version: u32) -> Option<String> {
    let stem = match name.rsplit_once('_') {
        Some((stem, "head")) => stem,
        Some((stem, "v2" | "v3")) => name.ends_with(&format!("v{version}")).then_some(stem)?,
        _ => name,
    };
    Some(format!("struct {stem}"))
}

fn c_type(rust: &str, version: u32) -> String {
    let c_type = |rust| c_type(rust, version);
    let rust = rust.trim();
    if let Some(function) = rust.strip_prefix("Option<unsafeextern\"C\"") {
        format!("typeof({}) *", c_type(&function[..function.len() - 1]))
    } else if let Some((parameters, result)) =
        rust.strip_prefix("fn(").and_then(|it| it.split_once(")->"))
    {
        let parameters: Vec<_> = parameters.split(',').map(c_type).collect();
        format!("typeof({})({})", c_type(result), parameters.join(", "))
    } else if let Some(target) = rust.strip_prefix("*mut") {
        format!("typeof({}) *", c_type(target))
    } else if let Some(target) = rust.strip_prefix("*const") {
        format!("typeof({}) const *", c_type(target))
    } else if let Some((item, len)) = rust.trim_matches(['[', ']']).split_once(';') {
        format!("typeof({})[{len}]", c_type(item))
    } else {
        match rust {
            "" | "()" | "c_void" => "void".into(),
            "c_char" => "char".into(),
            "c_int" | "i32" => "int".into(),
            "c_uint" => "unsigned".into(),
            "u8" => "uint8_t".into(),
            "i64" => "int64_t".into(),
            "u64" => "uint64_t".into(),
            "usize" => "size_t".into(),
            name if name == "bool" || name.ends_with("_t") => name.into(),
            name => c_struct(name, version).unwrap(),
        }
    }
}

/// C expressions that are true if the headers of `version` agree.
fn claims(declared: &Declared, version: u32) -> Vec<String> {
    let c_type = |rust: &str| c_type(&rust.split_whitespace().collect::<String>(), version);
    let mut claims = vec![format!("GGML_BACKEND_API_VERSION == {version}")];
    claims.extend(declared.constants.iter().map(|(name, value)| format!("{name} == {value}")));
    for (name, rust) in &declared.functions {
        claims.push(format!("SAME({name}, {})", c_type(rust)));
    }
    for Record { name, size, fields } in &declared.records {
        let Some(record) = c_struct(name, version) else { continue };
        let relation = if name.ends_with("_head") { ">=" } else { "==" };
        claims.push(format!("sizeof({record}) {relation} {size}"));
        for Field { name, offset, rust_type } in fields {
            let name = name.trim_start_matches("r#");
            let field = format!("(({record} *)0)->{name}");
            claims.push(format!("offsetof({record}, {name}) == {offset}"));
            claims.push(match *rust_type {
                "Unused" => format!("sizeof({field}) == sizeof(void *)"),
                _ => format!("SAME({field}, {})", c_type(rust_type)),
            });
        }
    }
    claims
}

/// The compiler's complaints, unless every claim holds in the `ggml` folder of `version`.
fn check(declared: &Declared, version: u32) -> Result<(), String> {
    let variable = format!("HOSTPIN_ABI_GGML_{version}");
    let ggml = env::var_os(&variable).unwrap_or_else(|| panic!("{variable} is not set"));
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .args(["include", "src"].map(|it| format!("-I{}", Path::new(&ggml).join(it).display())))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let assertion = |claim: &String| format!("_Static_assert({claim}, {claim:?});\n");
    let assertions: String = claims(declared, version).iter().map(assertion).collect();
    compiler.stdin.take().unwrap().write_all(format!("{PRELUDE}{assertions}").as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    let complaints = || String::from_utf8_lossy(&output.stderr).into_owned();
    output.status.success().then_some(()).ok_or_else(complaints)
}

#[test]
#[ignore = "needs ggml's headers: run .ci/llama"]
fn both_versions_of_the_headers_agree() {
    for version in [2, 3] {
        check(&sys::declared(), version).unwrap_or_else(|complaints| panic!("{complaints}"));
    }
}

#[test]
#[ignore = "needs ggml's headers: run .ci/llama"]
fn each_kind_of_wrong_declaration_is_caught() {
    let mistakes: [fn(&mut Declared); 5] = [
        |it| it.constants[0].1 += 1,
        |it| it.records[0].fields[1].offset += 8,
        |it| it.records[2].size += 8,
        |it| it.records[2].fields[1].rust_type = it.records[2].fields[0].rust_type,
        |it| it.functions[0].1 = "fn() -> c_int",
    ];
    for mistake in mistakes {
        let mut declared = sys::declared();
        mistake(&mut declared);
        assert!(check(&declared, 3).unwrap_err().contains("static assertion failed"));
    }
}
