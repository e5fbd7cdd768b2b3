// llama.cpp's programs print from a thread that they do not wait for, so on a busy machine they can exit
// without their last tokens. This library, in LD_PRELOAD, waits for that thread at the exit.

// From llama.cpp's common/log.h. They are weak because other programs get the preload too.
struct common_log;
[[gnu::weak]] common_log *common_log_main();
[[gnu::weak]] void common_log_flush(common_log *log);

[[gnu::destructor]] static void flush() {
    if (common_log_main) common_log_flush(common_log_main());
}
