//! Models, profiles and traces, read from files that these tests write.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod damage;
mod gguf;
mod profiles;
mod published;
mod reads;
mod safetensors;
mod support;
mod synthetic;
mod traces;
