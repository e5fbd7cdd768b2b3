//! What llama.cpp's settings mean for hostpin. The plug-in decides by them what it does, and
//! `hostpin run` asks beforehand, so that it adds the store's flags only where a store will run.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "only hostpin's own crates use this one")]

mod choice;
mod command_line;
mod config_ini;

pub use choice::{Choice, Gpu, Mode, Target, choose, pinning_backend};
pub use command_line::CommandLine;
