// The kernels, for every vendor. dialects.h is compiled in front of this file.
//
// abi.rs has the same constants and structs, and says what each field means. simulation.rs has the
// same logic. `.ci/kernels --write` renews the generated code.
//
// No block waits for one that has not started, so a device may run any number of them at a time.

#define THREADS 256
#define MAX_EXPERTS 4096
#define MAX_MISSES 512
#define MAX_TRAYS 128
#define BATCH 4
#define LINE 128

#define PADDING (-1)
#define MISS (-1)
#define ABSENT (-2)
#define ON_FILE 0
#define UNPINNED 1
#define SCATTERED 2
#define SPOILED 0xFFFFFFFEu

#define BAD_ID 1
#define TOO_MANY_MISSES 2
#define NOT_STAGED 3

#define AT(type, address) ((GLOBAL type *)(address))

typedef struct {
    u64 sent_bytes;
    i64 fault_value;
    u32 fault, fault_layer;
    u32 epoch, patience, trays, tray_bytes;
    u32 is_batch, has_given_up, next_tray, filled;
    u32 has_overlap, owner, rung, tickets, looks, arrived;
} Head;

typedef struct {
    u32 ring, ring_len, standby, housed, standby_end, unserved, unused[2];
} Bank;

typedef struct {
    u64 address;
    u32 number, victim;
    float ask;
    u32 newcomer, unused[2];
} Offer;

typedef struct {
    u64 from, len;
} Piece;

typedef struct {
    u32 hits, misses;
} Uses;

typedef struct {
    u32 bell, is_stray, refused_in, given_up_in, filled, count;
    u32 rows[MAX_MISSES], emptied[MAX_TRAYS];
} Mailbox;

typedef struct {
    u64 ids, slots, is_open, head, places, bids, sources, uses, bank, offers, mailbox, trays, size;
    u32 count, is_wide, layer, first, experts, widest, number, unused;
} Resolve;

typedef struct {
    u64 to, from, len, cleared;
} Copy;

typedef struct {
    u64 bank, stride, size, slots, sums;
    u32 count, is_wide;
} Digest;

// What one call does about its misses. Every block works out the same, from a table that only the
// last block to arrive changes.
typedef struct {
    u32 routed[MAX_EXPERTS / 32], missed[MAX_EXPERTS / 32];
    // By miss, in the order of their ids.
    unsigned short id[MAX_MISSES];
    u32 offer[MAX_MISSES];
    // The misses that the host must stage.
    unsigned short staged[MAX_MISSES];
    // The least id that missed, or NONE.
    u32 first_miss;
    u32 misses, staged_count, standby, housed, unserved, is_batch;
    // What the first thread tells the others.
    u32 is_owner, tray, is_last;
} Plan;

#define NONE 0xFFFFFFFFu

FUNCTION i64 get(u64 array, u32 is_wide, u32 at) {
    return is_wide ? AT(i64, array)[at] : AT(i32, array)[at];
}

FUNCTION void put(u64 array, u32 is_wide, u32 at, i32 value) {
    if (is_wide) AT(i64, array)[at] = value;
    else AT(i32, array)[at] = value;
}

FUNCTION u32 has_bit(IN_SHARED u32 *bits, u32 at) { return bits[at / 32] >> at % 32 & 1; }

// What one of `threads` threads reads at a time, from the vector `at` on: enough to fill the link.
typedef struct {
    Vector parts[BATCH];
} Batch;

FUNCTION Batch read_batch(u64 source, u64 len, u64 at, u32 threads) {
    Batch batch = {};
    for (u32 part = 0; part < BATCH; part++, at += threads) {
        GLOBAL Vector *from = AT(Vector, source) + at;
        if (at < len / sizeof(Vector)) batch.parts[part] = load_vector_fresh(from);
    }
    return batch;
}

FUNCTION void write_batch(u64 target, u64 len, u64 at, u32 threads, Batch batch) {
    for (u32 part = 0; part < BATCH; part++, at += threads) {
        if (at < len / sizeof(Vector)) AT(Vector, target)[at] = batch.parts[part];
    }
}

FUNCTION void copy(u64 target, u64 source, u64 len, u64 at, u32 threads) {
    for (; at < len / sizeof(Vector); at += BATCH * threads) {
        write_batch(target, len, at, threads, read_batch(source, len, at, threads));
    }
}

// Writes those bytes of `vector` at `at` that lie from `first` to `end`.
FUNCTION void write_within(u64 at, u64 first, u64 end, Vector vector) {
    u32 is_whole = at >= first && at + sizeof(Vector) <= end;
    if (is_whole && at % sizeof(Vector) == 0) {
        *AT(Vector, at) = vector;
    } else if (is_whole && at % 4 == 0) {
        GLOBAL u32 *words = AT(u32, at);
        words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
    } else {
        u64 low = (u64)vector.y << 32 | vector.x, high = (u64)vector.w << 32 | vector.z;
        for (u32 byte = 0; byte < sizeof(Vector); byte++, at++) {
            u64 eight = byte < 8 ? low : high;
            if (at >= first && at < end) *AT(unsigned char, at) = eight >> byte % 8 * 8;
        }
    }
}

// A piece of a file can start at any byte. It is the slow link that is read in whole lines, and the
// device's own memory that is written askew.
FUNCTION void gather(u64 target, u64 list, u64 size, u32 thread, u32 threads) {
    GLOBAL Piece *pieces = AT(Piece, list);
    for (u64 last = target + size; target < last; target += pieces++->len) {
        u64 skip = pieces->from % LINE, source = pieces->from - skip, end = target + pieces->len;
        u64 vectors = (skip + pieces->len + sizeof(Vector) - 1) / sizeof(Vector);
        for (u64 at = thread; at < vectors; at += BATCH * threads) {
            Batch batch = read_batch(source, vectors * sizeof(Vector), at, threads);
#pragma unroll
            for (u32 part = 0; part < BATCH; part++) {
                u64 to = target - skip + (at + part * threads) * sizeof(Vector);
                if (to < end) write_within(to, target, end, batch.parts[part]);
            }
        }
    }
}

// A step keeps its first fault.
FUNCTION void fail(Resolve call, u32 fault, i64 value) {
    GLOBAL Head *head = AT(Head, call.head);
    if (take_if_zero(&head->fault, fault) == 0) {
        head->fault_layer = call.layer;
        head->fault_value = value;
    }
}

FUNCTION i32 place_of(Resolve call, i64 id) {
    return (u64)id < call.experts ? AT(i32, call.places)[call.first + id] : ABSENT;
}

// All that a call does if every id hits. The first block gives each id a valid slot, which for a
// miss is replaced later.
FUNCTION void look_up(Resolve call, IN_SHARED Plan *plan) {
    u32 is_open = *AT(u32, call.is_open);
    for (u32 at = THREAD; at < call.count; at += THREADS) {
        i64 id = get(call.ids, call.is_wide, at);
        i32 place = place_of(call, id);
        if (is_open && place == MISS) take_least(&plan->first_miss, (u32)id);
        if (BLOCK != 0) continue;

        i32 slot = id == PADDING ? PADDING : is_open && place >= 0 ? place : 0;
        put(call.slots, call.is_wide, at, slot);
        if (!is_open) {
            store_fresh(&AT(Mailbox, call.mailbox)->is_stray, 1u);
        } else if (place != ABSENT) {
            GLOBAL Uses *uses = AT(Uses, call.uses) + call.first + id;
            add(place == MISS ? &uses->misses : &uses->hits, 1u);
        } else if (id != PADDING) {
            fail(call, BAD_ID, id);
        }
    }
}

// Keeps other calls from changing the table until this one commits. They can come only from an
// engine that resolves on two streams at once, whose step then fails.
FUNCTION u32 take_table(Resolve call) {
    GLOBAL Head *head = AT(Head, call.head);
    u32 owner = take_if_zero(&head->owner, call.number);
    fence_device();
    if (owner == 0 || owner == call.number) return 1;
    store_fresh(&head->has_overlap, 1u);
    return 0;
}

FUNCTION void mark_ids(Resolve call, IN_SHARED Plan *plan) {
    for (u32 at = THREAD; at < call.count; at += THREADS) {
        i64 id = get(call.ids, call.is_wide, at);
        i32 place = place_of(call, id);
        if (place != ABSENT) set_bits(&plan->routed[id / 32], 1u << id % 32);
        if (place == MISS) set_bits(&plan->missed[id / 32], 1u << id % 32);
    }
}

// The first block may not have counted this call's hits yet.
FUNCTION u32 is_used(Resolve call, IN_SHARED Plan *plan, u32 row) {
    u32 id = row - call.first;
    return AT(Uses, call.uses)[row].hits != 0 || (id < call.experts && has_bit(plan->routed, id));
}

// Takes the standby slot that the miss in `row` may keep, if there is one.
FUNCTION u32 admit(Resolve call, IN_SHARED Plan *plan, u32 standby_end, u32 row) {
    GLOBAL Offer *offers = AT(Offer, call.offers);
    GLOBAL u64 *sources = AT(u64, call.sources);
    float bid = AT(float, call.bids)[row];
    if (plan->is_batch || bid < 0) return NONE;
    // Only in place of a newcomer from the file may a victim drop to the file.
    u32 needs_home = sources[row] != ON_FILE;
    u32 next = needs_home && plan->housed > plan->standby ? plan->housed : plan->standby;
    for (; next < standby_end; next++) {
        u32 victim = offers[next].victim, has_home = sources[victim] != ON_FILE;
        if (!is_used(call, plan, victim) && (has_home ? next >= plan->housed : !needs_home)) break;
    }
    u32 stays = next < standby_end && bid > offers[next].ask;
    plan->unserved += next == standby_end;
    *(needs_home ? &plan->housed : &plan->standby) = next + stays;
    return stays ? next : NONE;
}

// Gives each miss a slot, on one thread. After a fault the plan has no misses.
FUNCTION void make_plan(Resolve call, IN_SHARED Plan *plan) {
    GLOBAL Head *head = AT(Head, call.head);
    Bank bank = *AT(Bank, call.bank);
    u32 words = (call.experts + 31) / 32, routed = 0, missed = 0;
    for (u32 word = 0; word < words; word++) {
        routed += count_bits(plan->routed[word]);
        missed += count_bits(plan->missed[word]);
    }
    plan->misses = plan->staged_count = plan->unserved = 0;
    plan->standby = bank.standby;
    plan->housed = bank.housed;
    plan->is_batch = head->is_batch || routed > call.widest;
    if (missed > bank.ring_len) {
        return fail(call, TOO_MANY_MISSES, (i64)bank.ring_len << 32 | missed);
    }

    for (u32 word = 0; word < words; word++) {
        for (u32 bits = plan->missed[word]; bits != 0; bits &= bits - 1) {
            u32 id = 32 * word + count_bits((bits & -bits) - 1), miss = plan->misses++;
            if (AT(u64, call.sources)[call.first + id] <= UNPINNED) {
                plan->staged[plan->staged_count++] = miss;
            }
            u32 kept = admit(call, plan, bank.standby_end, call.first + id);
            plan->id[miss] = id;
            plan->offer[miss] = kept != NONE ? kept : bank.ring++;
        }
    }
    // Another call may have committed since the look-up.
    if (missed == 0 || plan->id[0] != plan->first_miss) store_fresh(&head->has_overlap, 1u);
}

// The block that comes first asks the host for the misses that are not pinned.
FUNCTION void ring_bell(Resolve call, IN_SHARED Plan *plan) {
    GLOBAL Head *head = AT(Head, call.head);
    GLOBAL Mailbox *mailbox = AT(Mailbox, call.mailbox);
    if (add(&head->rung, 1u) != 0 || load_fresh(&head->has_given_up)) return;
    for (u32 at = 0; at < plan->staged_count; at++) {
        store_fresh(&mailbox->rows[at], call.first + plan->id[plan->staged[at]]);
    }
    store_fresh(&mailbox->count, plan->staged_count);
    fence_system();
    store_fresh(&mailbox->bell, 1u);
    fence_system();
}

// Waits for the host to fill a tray. Only the block that is next in line looks across the link, and
// tells the others. So every look takes as long, and counting them measures time.
FUNCTION u32 await_tray(Resolve call, u32 serial) {
    GLOBAL Head *head = AT(Head, call.head);
    GLOBAL Mailbox *mailbox = AT(Mailbox, call.mailbox);
    for (u64 turns = 0; !load_fresh(&head->has_given_up); turns++) {
        i32 ahead = (i32)(serial - load_fresh(&head->filled));
        if (ahead < 0) {
            fence_system();
            return 1;
        }
        // After calls have overlapped, no block may be next in line.
        u32 gives_up = turns / 16 > head->patience;
        if (ahead == 0) {
            u32 filled = load_fresh(&mailbox->filled), looks = add(&head->looks, 1u);
            if (filled != serial) {
                fence_system();
                store_fresh(&head->filled, filled);
                continue;
            }
            gives_up = looks >= head->patience ||
                       (looks % 64 == 0 && load_fresh(&mailbox->refused_in) == head->epoch);
        }
        if (gives_up) {
            store_fresh(&head->has_given_up, 1u);
            store_fresh(&mailbox->given_up_in, head->epoch);
        }
    }
    return 0;
}

FUNCTION u64 slot_of(Resolve call, IN_SHARED Plan *plan, u32 miss) {
    return AT(Offer, call.offers)[plan->offer[miss]].address;
}

FUNCTION u32 trays_per_expert(Resolve call) {
    u32 tray_bytes = AT(Head, call.head)->tray_bytes;
    return (call.size + tray_bytes - 1) / tray_bytes;
}

// Blocks draw trays in order, so the one that the host needs back is always with a running block.
FUNCTION void copy_staged(Resolve call, IN_SHARED Plan *plan) {
    GLOBAL Head *head = AT(Head, call.head);
    GLOBAL Mailbox *mailbox = AT(Mailbox, call.mailbox);
    u32 each = trays_per_expert(call), first = head->next_tray;
    for (;;) {
        if (THREAD == 0) {
            u32 tray = add(&head->tickets, 1u);
            u32 is_wanted = tray < plan->staged_count * each;
            plan->tray = is_wanted && await_tray(call, first + tray) ? tray : NONE;
        }
        BARRIER();
        u32 tray = plan->tray;
        if (tray == NONE) return;

        u32 position = (first + tray) % head->trays;
        u64 offset = (u64)(tray % each) * head->tray_bytes, left = call.size - offset;
        u64 slot = slot_of(call, plan, plan->staged[tray / each]);
        u64 len = left < head->tray_bytes ? left : head->tray_bytes;
        copy(slot + offset, call.trays + (u64)position * head->tray_bytes, len, THREAD, THREADS);
        // Every read of the tray is over by now, since what it gave has been written.
        BARRIER();
        if (THREAD == 0) store_fresh(&mailbox->emptied[position], first + tray + 1);
    }
}

// The position of `id` among the misses.
FUNCTION u32 rank_of(IN_SHARED Plan *plan, u32 id) {
    u32 rank = count_bits(plan->missed[id / 32] & ((1u << id % 32) - 1));
    for (u32 word = 0; word < id / 32; word++) rank += count_bits(plan->missed[word]);
    return rank;
}

// Gives the misses their slots, and enters those that stay in the table.
FUNCTION void commit(Resolve call, IN_SHARED Plan *plan) {
    GLOBAL Head *head = AT(Head, call.head);
    GLOBAL Bank *bank = AT(Bank, call.bank);
    GLOBAL Offer *offers = AT(Offer, call.offers);
    for (u32 at = THREAD; at < call.count && plan->misses != 0; at += THREADS) {
        i64 id = get(call.ids, call.is_wide, at);
        if ((u64)id < call.experts && has_bit(plan->missed, id)) {
            put(call.slots, call.is_wide, at, offers[plan->offer[rank_of(plan, id)]].number);
        }
    }
    u32 has_failed = plan->staged_count != 0 && load_fresh(&head->has_given_up);
    for (u32 miss = THREAD; miss < plan->misses; miss += THREADS) {
        GLOBAL Offer *offer = offers + plan->offer[miss];
        if (plan->offer[miss] < bank->ring + bank->ring_len) continue;
        u32 row = call.first + plan->id[miss];
        u32 is_spoiled = has_failed && AT(u64, call.sources)[row] <= UNPINNED;
        AT(i32, call.places)[offer->victim] = MISS;
        AT(i32, call.places)[row] = is_spoiled ? MISS : (i32)offer->number;
        offer->newcomer = is_spoiled ? SPOILED : row;
    }
    BARRIER();
    if (THREAD != 0) return;
    if (has_failed) fail(call, NOT_STAGED, 0);
    bank->standby = plan->standby;
    bank->housed = plan->housed;
    bank->unserved += plan->unserved;
    head->sent_bytes += plan->misses * call.size;
    head->next_tray += plan->staged_count * trays_per_expert(call);
    head->is_batch = plan->is_batch;
    head->rung = head->tickets = head->looks = head->arrived = 0;
    fence_device();
    store_fresh(&head->owner, 0u);
}

// The last block to come here commits.
FUNCTION void arrive(Resolve call, IN_SHARED Plan *plan) {
    if (THREAD == 0) {
        fence_device();
        plan->is_last = add(&AT(Head, call.head)->arrived, 1u) == BLOCKS - 1;
        fence_device();
    }
    BARRIER();
    if (plan->is_last) commit(call, plan);
}

FUNCTION void serve_misses(Resolve call, IN_SHARED Plan *plan) {
    u32 thread = BLOCK * THREADS + THREAD, threads = BLOCKS * THREADS;
    // The link is at work on the first miss while the plan is made.
    u64 first_source = AT(u64, call.sources)[call.first + plan->first_miss];
    u64 pinned_len = first_source > UNPINNED && !(first_source & SCATTERED) ? call.size : 0;
    Batch first = read_batch(first_source, pinned_len, thread, threads);

    if (THREAD == 0) plan->is_owner = take_table(call);
    if (THREAD < MAX_EXPERTS / 32) plan->routed[THREAD] = plan->missed[THREAD] = 0;
    BARRIER();
    if (!plan->is_owner) return;
    mark_ids(call, plan);
    BARRIER();
    if (THREAD == 0) {
        make_plan(call, plan);
        if (plan->staged_count != 0) ring_bell(call, plan);
    }
    BARRIER();
    // Only staging can fail, so without it the commit need not wait for the copies.
    if (plan->staged_count == 0) arrive(call, plan);

    for (u32 miss = 0; miss < plan->misses; miss++) {
        u64 source = AT(u64, call.sources)[call.first + plan->id[miss]], at = thread;
        if (miss == 0) {
            write_batch(slot_of(call, plan, 0), pinned_len, at, threads, first);
            at += BATCH * threads;
        }
        if (source & SCATTERED) {
            gather(slot_of(call, plan, miss), source - SCATTERED, call.size, thread, threads);
        } else if (source > UNPINNED) {
            copy(slot_of(call, plan, miss), source, call.size, at, threads);
        }
    }
    if (plan->staged_count != 0) {
        copy_staged(call, plan);
        arrive(call, plan);
    }
}

KERNEL void hostpin_resolve(Resolve call) {
    SHARED Plan plan;
    if (THREAD == 0) plan.first_miss = NONE;
    BARRIER();
    look_up(call, &plan);
    BARRIER();
    if (plan.first_miss != NONE) serve_misses(call, &plan);
}

// Moves a step's table to the device and back on the engine's own stream.
KERNEL void hostpin_copy(Copy call) {
    copy(call.to, call.from, call.len, BLOCK * THREADS + THREAD, BLOCKS * THREADS);
    if (call.cleared != 0 && BLOCK == 0 && THREAD == 0) *AT(u32, call.cleared) = 0;
}

// Stands in for an engine's kernel: it reads the slots that it is given, and adds up their words.
KERNEL void hostpin_digest(Digest call) {
    SHARED u32 total;
    u32 position = BLOCK % call.count, threads = BLOCKS / call.count * THREADS, sum = 0;
    i64 slot = get(call.slots, call.is_wide, position);
    if (slot == PADDING) return;
    if (THREAD == 0) total = 0;
    BARRIER();
    GLOBAL Vector *words = AT(Vector, call.bank + slot * call.stride);
    for (u64 at = BLOCK / call.count * THREADS + THREAD; at < call.size / 16; at += threads) {
        Vector v = words[at];
        u32 weight = 8 * (u32)at + 1;
        sum += v.x * weight + v.y * (weight + 2) + v.z * (weight + 4) + v.w * (weight + 6);
    }
    add(&total, sum);
    BARRIER();
    if (THREAD == 0) add(AT(u32, call.sums) + position, total);
}
