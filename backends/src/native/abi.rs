//! The ABI check: what [`declare`](super::declare) was given, put to a C compiler as assertions
//! about the vendors' own headers. `.ci/abi` fetches the headers and runs it.

use std::{
    collections::BTreeSet,
    env,
    ffi::CStr,
    io::Write,
    path::PathBuf,
    process::{Command, Output, Stdio},
};

/// Rust's names for C's types, and the tests that assertions are written with.
const PRELUDE: &str = "
#include <stddef.h>
#include <stdint.h>
typedef void c_void; typedef char c_char; typedef unsigned char c_uchar; typedef int c_int;
typedef unsigned c_uint; typedef unsigned long long c_ulonglong; typedef size_t usize;
typedef uint8_t u8; typedef int32_t i32; typedef uint32_t u32; typedef int64_t i64;
typedef uint64_t u64;
#define SAME(a, b) __builtin_types_compatible_p(typeof(a), b)
#define IS_POINTER(type) (__builtin_classify_type(*(type *)0) == __builtin_classify_type((void *)0))
";

/// One declaration, as a C expression that is true if the header agrees with it.
#[derive(Clone)]
pub(crate) struct Claim {
    /// The name that the header declares. Old headers lack some names.
    name: &'static str,
    holds: String,
    function: bool,
}

impl Claim {
    fn new(name: &'static str, holds: String) -> Self {
        Self { name, holds, function: false }
    }

    pub fn alias<T>(name: &'static str, target: &str) -> Self {
        let (size, pointer) = (size_of::<T>(), u8::from(target == "Handle"));
        Self::new(name, format!("sizeof({name}) == {size} && IS_POINTER({name}) == {pointer}"))
    }

    pub fn constant(name: &'static str, value: impl Constant) -> Self {
        Self::new(name, value.equals(name))
    }

    pub fn record<T>(name: &'static str) -> Self {
        let (size, align) = (size_of::<T>(), align_of::<T>());
        Self::new(name, format!("sizeof({name}) == {size} && _Alignof({name}) == {align}"))
    }

    pub fn field(record: &'static str, field: &str, offset: usize, rust_type: &str) -> Self {
        let (field, c_type) = (field.trim_start_matches("r#"), c_type(rust_type));
        let member = format!("(({record} *)0)->{field}");
        let same = match c_type.strip_prefix("Unnamed") {
            Some(size) => format!("sizeof({member}) == {}", size.trim_matches(['<', '>', ' '])),
            None => format!("SAME({member}, {c_type})"),
        };
        Self::new(record, format!("offsetof({record}, {field}) == {offset} && {same}"))
    }

    pub fn function(name: &'static str, result: &str, parameters: &[&str]) -> Self {
        let parameters: Vec<_> = parameters.iter().map(|rust| c_type(rust)).collect();
        let list = if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
        Self { name, holds: format!("SAME({name}, {result}({list}))"), function: true }
    }
}

pub(crate) trait Constant: Sized {
    fn equals(self, name: &str) -> String;
}

impl Constant for &CStr {
    fn equals(self, name: &str) -> String {
        format!("__builtin_strcmp({name}, {self:?}) == 0")
    }
}

macro_rules! integer_constants {
    ($($integer:ty),*) => {$(
        impl Constant for $integer {
            fn equals(self, name: &str) -> String {
                format!("(long long)({name}) == {self}")
            }
        }
    )*};
}
integer_constants!(i32, u32, usize);

/// Declarations use C's names for types, so only pointers and arrays are spelt differently.
fn c_type(rust: &str) -> String {
    let rust = rust.trim();
    if let Some(target) = rust.strip_prefix("*mut") {
        format!("{} *", c_type(target))
    } else if let Some(target) = rust.strip_prefix("*const") {
        format!("{} const *", c_type(target))
    } else if let Some((item, len)) = rust.trim_matches(['[', ']']).split_once(';') {
        format!("{}[{}]", c_type(item), len.trim())
    } else {
        rust.into()
    }
}

/// One version of one header.
pub(super) struct Header {
    folder: PathBuf,
    include: &'static str,
}

impl Header {
    fn compile(&self, flags: &[&str], body: &str) -> Output {
        let mut compiler = Command::new("cc")
            .args(["-D__HIP_PLATFORM_AMD__", "-w", "-xc", "-", "-I"])
            .arg(&self.folder)
            .args(flags)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        // By its full path, so that a copy installed on the system cannot stand in for it.
        let source = format!("#include {:?}\n{body}", self.folder.join(self.include));
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        compiler.wait_with_output().unwrap()
    }

    /// The claims about things that this version has. A macro never counts as a function: it
    /// redirects to another symbol than the one that we would load.
    pub fn knows(&self, claims: &[Claim]) -> Vec<Claim> {
        let words = |flag| {
            let output = self.compile(&["-E", flag], "");
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            let text = String::from_utf8_lossy(&output.stdout);
            let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
            words.map(String::from).collect::<BTreeSet<_>>()
        };
        let (code, macros) = (words("-P"), words("-dM"));
        let known = |claim: &&Claim| {
            code.contains(claim.name) || (!claim.function && macros.contains(claim.name))
        };
        claims.iter().filter(known).cloned().collect()
    }

    /// The compiler's complaints, unless every claim holds.
    pub fn check(&self, claims: &[Claim]) -> Result<(), String> {
        let assertion =
            |Claim { holds, .. }: &Claim| format!("_Static_assert({holds}, {holds:?});\n");
        let assertions: String = claims.iter().map(assertion).collect();
        let output = self.compile(&["-fsyntax-only"], &format!("{PRELUDE}{assertions}"));
        let complaints = || String::from_utf8_lossy(&output.stderr).into_owned();
        output.status.success().then_some(()).ok_or_else(complaints)
    }
}

/// The versions of `include` in the folders that `variable` lists, as `PATH` would.
pub(super) fn headers(variable: &str, include: &'static str) -> Vec<Header> {
    let folders = env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set"));
    env::split_paths(&folders).map(|folder| Header { folder, include }).collect()
}

/// Every claim holds in each version that has it, and none is missing from them all.
pub(super) fn agrees(variable: &str, include: &'static str, claims: &[Claim]) {
    let mut unseen: BTreeSet<_> = claims.iter().map(|claim| claim.name).collect();
    for header in headers(variable, include) {
        let (known, path) = (header.knows(claims), header.folder.join(include));
        if let Err(complaints) = header.check(&known) {
            panic!("{} disagrees:\n{complaints}", path.display());
        }
        unseen.retain(|&name| known.iter().all(|claim| claim.name != name));
        println!("{} of {} claims checked in {}", known.len(), claims.len(), path.display());
    }
    assert!(unseen.is_empty(), "no version of {include} has {unseen:?}");
}
