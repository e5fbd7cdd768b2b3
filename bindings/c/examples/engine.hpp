// What the examples share: error handling, and a model whose every byte can be checked.
#pragma once

#include <hostpin.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

inline void check(HostpinStatus status) {
    if (status != HOSTPIN_STATUS_OK) {
        std::fprintf(stderr, "hostpin: %s\n", hostpin_last_error());
        std::exit(EXIT_FAILURE);
    }
}

inline void print_message(void *, HostpinLogLevel, const char *message) {
    std::fprintf(stderr, "hostpin: %s\n", message);
}

inline void expect(bool holds, const char *claim) {
    if (!holds) {
        std::fprintf(stderr, "expected %s\n", claim);
        std::exit(EXIT_FAILURE);
    }
}

struct Model {
    uint32_t layers = 4;
    uint32_t experts = 16;
    std::vector<uint64_t> part_bytes = {20'000, 20'000, 30'001};

    static uint8_t weight(HostpinExpertId id, uint32_t part, uint64_t at) {
        uint64_t place = uint64_t{id.layer} << 52 | uint64_t{id.expert} << 40 | uint64_t{part} << 32;
        uint64_t mixed = (place | at) * 0x9E3779B97F4A7C15;
        return static_cast<uint8_t>((mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 >> 56);
    }

    // An engine reads its own file here.
    static int read(void *, HostpinExpertId id, uint32_t part, uint64_t offset, void *into,
                    size_t bytes) {
        for (size_t i = 0; i < bytes; i++) {
            static_cast<uint8_t *>(into)[i] = weight(id, part, offset + i);
        }
        return 0;
    }

    // Stands in for a kernel.
    void compute(HostpinExpertId id, uint32_t part, const void *weights, uint64_t bytes) const {
        expect(bytes == part_bytes[part], "the part's length");
        for (uint64_t at = 0; at < bytes; at++) {
            expect(static_cast<const uint8_t *>(weights)[at] == weight(id, part, at), "its bytes");
        }
    }

    // complement.cpp shows these steps in place.
    HostpinSource *source() const {
        std::vector<HostpinPartSpec> parts;
        for (uint32_t i = 0; i < layers * experts; i++) {
            for (uint64_t bytes : part_bytes) parts.push_back({{i / experts, i % experts}, bytes});
        }
        HostpinSourceInfo info = HOSTPIN_INIT(HostpinSourceInfo);
        info.parts = parts.data();
        info.part_count = parts.size();
        info.read = read;
        HostpinSource *source;
        check(hostpin_source_create(&info, nullptr, &source));
        return source;
    }
};

inline HostpinFigures figures_of(const HostpinStore *store) {
    HostpinReport *report;
    check(hostpin_store_report(store, &report));
    HostpinFigures figures = HOSTPIN_INIT(HostpinFigures);
    check(hostpin_report_figures(report, &figures));
    hostpin_report_release(report);
    return figures;
}
