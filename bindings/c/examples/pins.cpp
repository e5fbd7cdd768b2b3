// Pins the mapping of an engine's model file where it lies, or else reads the file into pinned blocks.
#include <sys/mman.h>
#include <unistd.h>

#include "engine.hpp"

// A model file with one tensor for each layer, end to end, and its read-only mapping.
struct File {
    static constexpr uint32_t tensors = 4;
    static constexpr size_t tensor_bytes = 300'000;
    FILE *stream = std::tmpfile();
    char *mapping;

    File() {
        expect(stream != nullptr, "a temporary file");
        for (uint32_t layer = 0; layer < tensors; layer++)
            for (size_t at = 0; at < tensor_bytes; at++)
                std::fputc(Model::weight({layer, 0}, 0, at), stream);
        expect(std::fflush(stream) == 0, "room for the file");
        void *start = mmap(nullptr, tensors * tensor_bytes, PROT_READ, MAP_SHARED, fileno(stream), 0);
        expect(start != MAP_FAILED, "a mapping");
        mapping = static_cast<char *>(start);
    }

    ~File() {
        munmap(mapping, tensors * tensor_bytes);
        std::fclose(stream);
    }

    static int read(void *file, size_t tensor, void *into, size_t bytes) {
        int descriptor = fileno(static_cast<File *>(file)->stream);
        ssize_t got = pread(descriptor, into, bytes, static_cast<off_t>(tensor * tensor_bytes));
        return got == static_cast<ssize_t>(bytes) ? 0 : -1;
    }
};

static HostpinBlocks *pin_tensors(HostpinBackend *backend, File &file) {
    std::vector<HostpinRegion> regions;  // Hottest first.
    std::vector<uint64_t> sizes(file.tensors, file.tensor_bytes);
    for (size_t i = 0; i < file.tensors; i++)
        regions.push_back({file.mapping + i * file.tensor_bytes, sizes[i]});

    HostpinPins *pins;
    HostpinBlocks *blocks;
    check(hostpin_pins_begin(backend, nullptr, &pins));
    if (hostpin_pins_check_in_place(pins, HOSTPIN_PIN_READ_ONLY) == HOSTPIN_STATUS_OK) {
        check(hostpin_pins_pin_in_place(pins, regions.data(), regions.size(),
                                        HOSTPIN_PIN_READ_ONLY, nullptr, &blocks));
    } else {
        // File::read(user_data, position, into, bytes) runs on many threads.
        check(hostpin_pins_allocate(pins, sizes.data(), sizes.size(), File::read, &file, &blocks));
    }

    HostpinReport *report;
    check(hostpin_pins_finish(pins, &report));  // Logs each downgrade.
    hostpin_report_release(report);
    hostpin_pins_release(pins);
    return blocks;
}

// Says whether the tensors were used in the mapping itself.
static bool run(HostpinBackend *backend, File &file) {
    Model model;
    model.part_bytes = {file.tensor_bytes};
    HostpinBlocks *blocks = pin_tensors(backend, file);
    bool in_place = true;
    for (uint32_t i = 0; i < file.tensors; i++) {
        const void *mapped = file.mapping + i * file.tensor_bytes;
        HostpinBlockView view = HOSTPIN_INIT(HostpinBlockView);
        check(hostpin_blocks_view(blocks, i, &view));
        const void *weights = view.host ? view.host : mapped;  // NULL past the RAM budget.
        model.compute({i, 0}, 0, weights, view.bytes);
        expect(view.tier == HOSTPIN_TIER_PINNED, "a pin for every tensor");
        in_place &= weights == mapped;
    }
    hostpin_blocks_release(blocks);
    return in_place;
}

int main() {
    check(hostpin_set_log_callback(HOSTPIN_LOG_LEVEL_WARNING, print_message, nullptr));
    File file;
    HostpinBackend *best, *host, *arc;
    check(hostpin_backend_open(nullptr, nullptr, &best));
    std::puts(run(best, file) ? "pinned in place" : "read into pinned blocks");

    // Both ways, whatever this machine has. The Arc's driver pins no memory but its own.
    check(hostpin_backend_open("host", nullptr, &host));
    check(hostpin_backend_limit(host, "arc-a770", &arc));
    expect(run(host, file), "the mapping itself");
    expect(!run(arc, file), "a copy");
    for (HostpinBackend *backend : {best, host, arc}) hostpin_backend_release(backend);
}
