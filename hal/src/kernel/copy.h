// How a GPU's threads share the reading of many bytes. Each function is called by `threads` threads,
// of which the caller is number `thread`.

// The vectors that a thread reads before it writes any: enough to fill the link.
#define BATCH 4
#define BATCH_BYTES (BATCH * sizeof(Vector))
// The link is fastest when it is read in whole lines of so many bytes.
#define LINE 128

typedef struct {
    Vector vectors[BATCH];
} Batch;

// Reads every `threads`th vector from the vector `at` on. `source` and `len` are whole vectors.
FUNCTION Batch read_batch(u64 source, u64 len, u64 at, u32 threads) {
    Batch batch = {};
    for (u32 n = 0; n < BATCH; n++, at += threads) {
        if (at < len / sizeof(Vector)) batch.vectors[n] = load_vector_fresh(AT(Vector, source, at));
    }
    return batch;
}

FUNCTION void write_batch(u64 target, u64 len, u64 at, u32 threads, Batch batch) {
    for (u32 n = 0; n < BATCH; n++, at += threads) {
        if (at < len / sizeof(Vector)) *AT(Vector, target, at) = batch.vectors[n];
    }
}

// Writes `vector` at the address `at`, but only its bytes that lie from `first` to `end`.
FUNCTION void write_within(u64 at, u64 first, u64 end, Vector vector) {
    u32 is_whole = at >= first && at + sizeof(Vector) <= end;
    if (is_whole && at % sizeof(Vector) == 0) {
        *AT(Vector, at, 0) = vector;
    } else if (is_whole && at % 4 == 0) {
        GLOBAL u32 *words = AT(u32, at, 0);
        words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
    } else {
        u64 low = (u64)vector.y << 32 | vector.x, high = (u64)vector.w << 32 | vector.z;
        for (u32 byte = 0; byte < sizeof(Vector); byte++, at++) {
            u64 eight = byte < 8 ? low : high;
            if (at >= first && at < end) *AT(unsigned char, at, 0) = eight >> byte % 8 * 8;
        }
    }
}

// Copies between any two addresses. The slow link is read in whole lines, from the start of the
// source's first line on, and it is the writes to the device's own memory that are unaligned.
FUNCTION void copy(u64 target, u64 source, u64 len, u32 thread, u32 threads) {
    u64 skip = source % LINE;
    u64 vectors = (skip + len + sizeof(Vector) - 1) / sizeof(Vector);
    u32 is_aligned = skip == 0 && (target | len) % sizeof(Vector) == 0;
    for (u64 at = thread; at < vectors; at += BATCH * threads) {
        Batch batch = read_batch(source - skip, vectors * sizeof(Vector), at, threads);
        if (is_aligned) {
            write_batch(target, len, at, threads, batch);
            continue;
        }
#pragma unroll
        for (u32 n = 0; n < BATCH; n++) {
            u64 to = target - skip + (at + n * threads) * sizeof(Vector);
            if (to < target + len) write_within(to, target, target + len, batch.vectors[n]);
        }
    }
}

// This thread's share of `kernel::digest`.
FUNCTION u32 sum_words(u64 address, u64 len, u32 thread, u32 threads) {
    u32 sum = 0;
    if ((address | len) % sizeof(Vector) != 0) {
        for (u64 at = thread; at < len; at += threads) {
            sum += ((u32)*AT(unsigned char, address, at) << at % 4 * 8) * (2 * (u32)(at / 4) + 1);
        }
        return sum;
    }
    for (u64 at = thread; at < len / sizeof(Vector); at += threads) {
        Vector v = *AT(Vector, address, at);
        u32 weight = 8 * (u32)at + 1;
        sum += v.x * weight + v.y * (weight + 2) + v.z * (weight + 4) + v.w * (weight + 6);
    }
    return sum;
}
