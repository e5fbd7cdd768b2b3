// Replaces an engine's one big pinned allocation, on whatever GPU this machine has.
#include "engine.hpp"

static HostpinComplement *load_experts(Model &model) {
    std::vector<HostpinPartSpec> parts;
    for (uint32_t layer = 0; layer < model.layers; layer++)
        for (uint32_t expert = 0; expert < model.experts; expert++)
            for (uint64_t bytes : model.part_bytes) parts.push_back({{layer, expert}, bytes});

    HostpinSourceInfo info = HOSTPIN_INIT(HostpinSourceInfo);
    info.parts = parts.data();
    info.part_count = parts.size();
    info.user_data = &model;
    info.read = Model::read;  // (user_data, id, part, offset, into, bytes), from many threads

    HostpinBackend *backend;
    HostpinSource *source;
    HostpinComplement *complement;
    check(hostpin_backend_open(nullptr, nullptr, &backend));
    check(hostpin_source_create(&info, nullptr, &source));
    check(hostpin_complement_load(backend, source, nullptr, &complement));
    hostpin_source_release(source);  // The complement keeps what it needs.
    hostpin_backend_release(backend);
    return complement;
}

int main() {
    check(hostpin_set_log_callback(HOSTPIN_LOG_LEVEL_WARNING, print_message, nullptr));
    Model model;
    HostpinComplement *complement = load_experts(model);

    for (uint32_t i = 0; i < model.layers * model.experts; i++) {
        HostpinExpertId id = {i / model.experts, i % model.experts};
        for (uint32_t part = 0; part < model.part_bytes.size(); part++) {
            HostpinView view = HOSTPIN_INIT(HostpinView);
            check(hostpin_complement_view(complement, id, part, &view));
            expect(view.host != nullptr, "RAM for every expert");
            model.compute(id, part, view.host, view.bytes);  // In place of `base + offset`.
        }
    }

    HostpinReport *report;
    const char *json;
    check(hostpin_complement_report(complement, &report));
    check(hostpin_report_json(report, &json));
    std::puts(json);
    hostpin_report_release(report);
    hostpin_complement_release(complement);
}
