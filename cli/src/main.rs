//! The `hostpin` command.
//!
//! It uses the libraries only through their public API, as an engine would. Each command returns
//! one value that is both `Display` and `Serialize`, so people and scripts get the same facts.

mod bench;
mod captured;
mod commands;
mod engine;
mod flags;
mod hub;
mod interrupt;
mod memory_source;
mod plot;
mod readback;
mod scratch;
mod summary;
mod terminal;

use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgAction, Parser, Subcommand};

use crate::commands::{
    completions, demo, devices, inspect, load, plan, plugin, probe, replay, run, synthesize,
};

/// Keeps a Mixture-of-Experts model's experts in VRAM and pinned RAM, and says what happened.
///
/// A SIZE is 14GiB, 700MiB, 1.5G or a number of bytes. GiB and G are 2^30, and GB is 10^9.
///
/// A command takes the first GPU, or else the host backend with a notice. A device that is named
/// and unavailable is an error. Only plan, load and replay use several devices; the other commands
/// take the last --device.
///
/// A name such as Qwen/Qwen3-30B-A3B is looked up in the local Hugging Face cache: HF_HUB_CACHE,
/// HF_HOME or ~/.cache/huggingface. No command downloads weights.
///
/// Warnings, logs and progress bars go to standard error. Colour and progress bars appear only on a
/// terminal, and NO_COLOR turns colour off.
///
/// The exit status is 0 for success, 1 for a failure and 2 for wrong usage. After Ctrl-C or
/// SIGTERM, memory is released, scratch files are removed and the status is 130; a second signal
/// exits at once. The status of run is that of its program.
#[derive(Parser)]
#[command(name = "hostpin", version, args_override_self = true, verbatim_doc_comment)]
#[command(
    after_help = "Start with `hostpin run -- llama-server -m MODEL`, with `hostpin plan MODEL` before a download, or with `hostpin demo`."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object on standard output, and nothing else there
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,
    /// Log more on standard error; repeat for more still. RUST_LOG overrides it
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = "Output")]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Run one of llama.cpp's programs with the plug-in, and with the best flags for this card
    Run(run::Args),
    /// Load, verify and replay a small model here, then show how much is pinned on users' PCs
    ///
    /// The first half writes a model of 18 MiB to the temporary folder, caches a quarter of it, and
    /// replays a trace with --verify. The second half pins a full-size model on each built-in
    /// machine, beside what one large pin would get. That half runs on the simulator, and does not
    /// take the RAM.
    #[command(verbatim_doc_comment)]
    Demo(demo::Args),
    /// List each vendor's GPUs with their free VRAM and PCIe link, or why there are none
    ///
    /// The link that is shown is the slowest one on the way to the card, at its theoretical rate. A
    /// card that gets fewer lanes than it has draws a warning. An older or an idle link does not.
    #[command(verbatim_doc_comment)]
    Devices(devices::Args),
    /// Find the largest single pin, and the total in pieces of 0.5 GiB
    ///
    /// The largest pin is found to 1/32 GiB. The probe really pins that memory for a moment, so set
    /// --up-to on a busy or very large machine. Its output belongs in a bug report about pinning.
    #[command(verbatim_doc_comment)]
    Probe(probe::Args),
    /// Show a model's layers, experts, parts and size classes
    ///
    /// Only the headers are needed, but the files must have their full length. For the start of a
    /// download, use plan.
    #[command(verbatim_doc_comment)]
    Inspect(inspect::Args),
    /// Say whether a model fits, how fast it can be and how to run it, from the start of its download
    ///
    /// The plan reads only headers, takes no VRAM for experts and pins nothing. For a hub model
    /// that is not in the local cache, it fetches the headers and keeps nothing. It follows
    /// HF_TOKEN, HF_ENDPOINT and HF_HUB_OFFLINE.
    ///
    /// A GGUF model is planned for `hostpin run`. The other weights are those that llama.cpp puts
    /// on the GPU, and embedding tables count as RAM. The context is what llama-server 1.0.0
    /// allocates by default: keys and values at 16 bits, windows, indexers and recurrent state, for
    /// four slots. --cache-type makes it smaller. Of the flags of load, only the budgets and
    /// --vram-reserve reach the plug-in. The others change the plan, but not `hostpin run`.
    ///
    /// A safetensors model is planned for transformers. Among the other weights, FP8 counts twice
    /// and packed weights count four times, because transformers unpacks them. The context is keys
    /// and values at 16 bits, by config.json, without recurrent state.
    ///
    /// With --trace, the plan plays the trace from a cold start through caches of several sizes.
    /// The tokens a second are the speed of the link, or of the disk, over the bytes that a token
    /// misses.
    ///
    /// With --machine, a quarter of that machine's RAM is left to its system, up to 4 GiB. --ram
    /// gives an exact figure.
    #[command(verbatim_doc_comment)]
    Plan(plan::Args),
    /// Place a model's experts, report where they are, and release them
    ///
    /// The flags under Placement, Swaps and Pinning are the library's settings. Rust, C and Python
    /// have them under the same names, with _ for -. The exceptions are --lendable and
    /// --shrinkable, which end in _bytes, and --no-lock and --no-huge-pages, which turn off lock
    /// and huge_pages. --half-life, --margin and --swaps-per-round are swap_half_life, swap_margin
    /// and swaps_per_round in C and Python, and the fields of swaps in Rust. In C, a switch is a
    /// bit of flags, such as HOSTPIN_CONFIG_MIRROR or HOSTPIN_CONFIG_NO_LOCK.
    ///
    /// With several devices, --ram-budget and --pin-reserve are for all devices together, and the
    /// flags about VRAM apply to each device.
    ///
    /// --verify sends each expert by the path that it really takes. Its buffer is pinned before the
    /// load, and takes 32 MiB, or one expert if that is more. The checksum is zlib's CRC-32 of the
    /// bytes that were read back, without padding. The experts are in order of layer and number,
    /// and each expert's parts are in the byte order of their tensor names.
    #[command(verbatim_doc_comment)]
    Load(load::Args),
    /// Load a model, then fetch each token's experts as an engine would
    ///
    /// Each layer's experts are fetched in parts if they outnumber --ring-slots. Tokens that the
    /// trace marks as one pass are fetched together and count as one token, and a pass of more than
    /// 16 tokens evicts nothing. Swaps land between tokens, so the hits are the same on every run,
    /// unless some experts are left in the file.
    ///
    /// With --captured, each token is one launch of a graph on each device, where the backend can
    /// capture one. A pass of several tokens is still fetched.
    ///
    /// With --verify, each expert is checked when it is used, and all are checked at the end. That
    /// changes no count, but adds to the time. --save-profile adds this run's counts to those of
    /// --profile.
    ///
    /// A replay runs no engine's kernels, and its fetches do not wait at each layer as an engine
    /// must. To compare the speed of fetch and --captured, use `hostpin bench --only resolve`.
    #[command(verbatim_doc_comment)]
    Replay(replay::Args),
    /// Measure this machine's load and link rates beside their ceilings and baselines
    ///
    /// Each row runs hostpin, its ceiling and its baselines in turn, on data that is not zero, and
    /// gives medians after a warm-up. Loads are timed without their release. Targets are judged
    /// only on a real GPU, and a missed target does not change the exit status.
    ///
    /// The groups ram, in-place, cold and disk need Linux, and the last two need a file of your own
    /// on a real disk. disk also needs direct reads, in-place needs a driver with read-only pins,
    /// idle needs Unix, and resolve needs a backend with kernels. A group that cannot run is listed
    /// as skipped. If a group fails, the others still run and the exit status is 1.
    ///
    /// With --json, each row also goes to standard error as soon as it is measured.
    #[command(verbatim_doc_comment)]
    Bench(bench::Args),
    /// Write a model of random bytes, and optionally a routing trace for it
    ///
    /// The model has the shape of Qwen3.8-Flash-Next in IQ2_XS: 48 layers, with experts of 1.2 to
    /// 1.5 MB. It can have up to 256 GiB. In the trace a few experts are hot, and that set drifts.
    #[command(verbatim_doc_comment)]
    Synthesize(synthesize::Args),
    /// Print where the llama.cpp plug-in is, for GGML_BACKEND_PATH
    Plugin,
    /// Print a completion script for a shell
    Completions(completions::Args),
}

impl Cli {
    fn run(self) -> Result<()> {
        let json = self.json;
        match self.command {
            Command::Run(args) => run::run(&args),
            Command::Demo(args) => terminal::print(&demo::run(&args)?, json),
            Command::Devices(args) => terminal::print(&devices::run(&args)?, json),
            Command::Probe(args) => terminal::print(&probe::run(&args)?, json),
            Command::Inspect(args) => terminal::print(&inspect::run(&args)?, json),
            Command::Plan(args) => terminal::print(&plan::run(&args)?, json),
            Command::Load(args) => terminal::print(&load::run(&args)?, json),
            Command::Replay(args) => terminal::print(&replay::run(&args)?, json),
            Command::Bench(args) => bench::run(&args, json),
            Command::Synthesize(args) => terminal::print(&synthesize::run(&args)?, json),
            Command::Plugin => terminal::print(&plugin::run()?, json),
            Command::Completions(args) => terminal::print(&completions::run(&args)?, json),
        }
    }
}

fn main() -> ExitCode {
    if let Some(watched) = run::watcher::run_if_asked() {
        return watched.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let cli = Cli::parse();
    terminal::start_logging(cli.verbose);
    match cli.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) if interrupt::is_requested() => {
            terminal::error("interrupted; everything is released");
            ExitCode::from(interrupt::STATUS)
        }
        Err(error) => {
            terminal::error(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
