// The declarations of version 1's header. .ci/c checks that today's header has every line.
#ifndef HOSTPIN_H
#define HOSTPIN_H
#include <stddef.h>
#include <stdint.h>
#define HOSTPIN_SOURCE_NO_DIRECT_READS 1
#define HOSTPIN_CONFIG_REQUIRE_PINNED 1
#define HOSTPIN_CONFIG_NO_LOCK 2
#define HOSTPIN_CONFIG_NO_HUGE_PAGES 4
#define HOSTPIN_WHOLE 4294967295
enum HostpinStatus
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    HOSTPIN_STATUS_OK = 0,
    HOSTPIN_STATUS_INVALID = 1,
    HOSTPIN_STATUS_UNSUPPORTED = 2,
    HOSTPIN_STATUS_UNAVAILABLE = 3,
    HOSTPIN_STATUS_REFUSED = 4,
    HOSTPIN_STATUS_DEVICE_LOST = 5,
    HOSTPIN_STATUS_SYSTEM = 6,
    HOSTPIN_STATUS_NOT_FOUND = 7,
    HOSTPIN_STATUS_IO = 8,
    HOSTPIN_STATUS_FORMAT = 9,
    HOSTPIN_STATUS_UNKNOWN_EXPERT = 10,
    HOSTPIN_STATUS_NOT_PINNED = 11,
    HOSTPIN_STATUS_RING_TOO_SMALL = 12,
    HOSTPIN_STATUS_BUSY = 13,
    HOSTPIN_STATUS_CANCELLED = 14,
    HOSTPIN_STATUS_INTERNAL = 15,
};
#ifndef __cplusplus
typedef uint32_t HostpinStatus;
#endif // __cplusplus
enum HostpinLogLevel
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    HOSTPIN_LOG_LEVEL_ERROR = 1,
    HOSTPIN_LOG_LEVEL_WARNING = 2,
    HOSTPIN_LOG_LEVEL_INFO = 3,
    HOSTPIN_LOG_LEVEL_DEBUG = 4,
};
#ifndef __cplusplus
typedef uint32_t HostpinLogLevel;
#endif // __cplusplus
enum HostpinDeviceKind
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    HOSTPIN_DEVICE_KIND_OTHER = 0,
    HOSTPIN_DEVICE_KIND_DISCRETE = 1,
    HOSTPIN_DEVICE_KIND_INTEGRATED = 2,
    HOSTPIN_DEVICE_KIND_HOST = 3,
};
#ifndef __cplusplus
typedef uint32_t HostpinDeviceKind;
#endif // __cplusplus
enum HostpinTier
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    HOSTPIN_TIER_OTHER = 0,
    HOSTPIN_TIER_VRAM = 1,
    HOSTPIN_TIER_PINNED = 2,
    HOSTPIN_TIER_LOCKED = 3,
    HOSTPIN_TIER_PAGEABLE = 4,
    HOSTPIN_TIER_FILE = 5,
};
#ifndef __cplusplus
typedef uint32_t HostpinTier;
#endif // __cplusplus
enum HostpinRoute
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    HOSTPIN_ROUTE_DEFAULT = 0,
    HOSTPIN_ROUTE_ALLOCATE = 1,
    HOSTPIN_ROUTE_REGISTER = 2,
};
#ifndef __cplusplus
typedef uint32_t HostpinRoute;
#endif // __cplusplus
enum HostpinStop
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    HOSTPIN_STOP_OTHER = 0,
    HOSTPIN_STOP_COMPLETE = 1,
    HOSTPIN_STOP_REFUSED = 2,
    HOSTPIN_STOP_RAM_BUDGET = 3,
    HOSTPIN_STOP_RAM_LOW = 4,
};
#ifndef __cplusplus
typedef uint32_t HostpinStop;
#endif // __cplusplus
enum HostpinWarningKind
#ifdef __cplusplus
  : uint32_t
#endif // __cplusplus
 {
    HOSTPIN_WARNING_KIND_OTHER = 0,
    HOSTPIN_WARNING_KIND_PIN_REFUSED = 1,
    HOSTPIN_WARNING_KIND_LOCK_REFUSED = 2,
    HOSTPIN_WARNING_KIND_ON_FILE = 3,
    HOSTPIN_WARNING_KIND_ROUTE_CHANGED = 4,
    HOSTPIN_WARNING_KIND_STAGING_PAGEABLE = 5,
    HOSTPIN_WARNING_KIND_NO_SPARES = 6,
    HOSTPIN_WARNING_KIND_VRAM_SHORT = 7,
    HOSTPIN_WARNING_KIND_CARD_FIGURE_MISSING = 8,
};
#ifndef __cplusplus
typedef uint32_t HostpinWarningKind;
#endif // __cplusplus
typedef struct HostpinBackend HostpinBackend;
typedef struct HostpinComplement HostpinComplement;
typedef struct HostpinLease HostpinLease;
typedef struct HostpinLoan HostpinLoan;
typedef struct HostpinProfile HostpinProfile;
typedef struct HostpinReport HostpinReport;
typedef struct HostpinSource HostpinSource;
typedef struct HostpinStore HostpinStore;
typedef struct HostpinTimeline HostpinTimeline;
typedef void (*HostpinLogFn)(void *user_data, HostpinLogLevel level, const char *message);
typedef struct {
    size_t struct_size;
    char backend[32];
    char name[256];
    char pci[32];
    uint32_t index;
    HostpinDeviceKind kind;
    uint64_t total_bytes;
} HostpinDeviceInfo;
typedef struct {
    void *user_data;
    void (*release)(void *user_data);
} HostpinKeepAlive;
typedef struct {
    uint32_t layer;
    uint32_t expert;
} HostpinExpertId;
typedef struct {
    HostpinExpertId id;
    uint64_t bytes;
} HostpinPartSpec;
typedef int (*HostpinReadFn)(void *user_data,
                             HostpinExpertId id,
                             uint32_t part,
                             uint64_t offset,
                             void *into,
                             size_t bytes);
typedef struct {
    size_t struct_size;
    size_t part_count;
    const HostpinPartSpec *parts;
    void *user_data;
    HostpinReadFn read;
} HostpinSourceInfo;
typedef struct {
    size_t struct_size;
    const char *name;
    const char *dtype;
    size_t rank;
    const uint64_t *shape;
    uint64_t bytes;
} HostpinPartInfo;
typedef int (*HostpinProgressFn)(void *user_data, uint64_t done_bytes, uint64_t total_bytes);
typedef struct {
    uint64_t value;
    uint64_t is_set;
} HostpinOptional;
typedef struct {
    size_t struct_size;
    uint32_t flags;
    uint32_t route;
    const HostpinProfile *profile;
    size_t expert_count;
    const HostpinExpertId *experts;
    void *progress_user_data;
    HostpinProgressFn progress;
    HostpinOptional ram_budget;
    HostpinOptional pin_reserve;
    uint64_t max_chunk;
    uint32_t threads;
    uint32_t tail_padding;
    HostpinOptional vram_budget;
    HostpinOptional vram_reserve;
    uint64_t ring_slots;
    uint64_t lendable_bytes;
    HostpinOptional swaps_per_round;
    float swap_half_life;
    float swap_margin;
} HostpinConfig;
typedef struct {
    size_t struct_size;
    HostpinTier tier;
    uint32_t part_count;
    uint64_t offset;
    uint64_t bytes;
    uint64_t device_address;
    const void *host;
    uint64_t device_alias;
} HostpinView;
typedef struct {
    size_t struct_size;
    uint64_t tokens;
    uint64_t lookups;
    uint64_t hits;
    uint64_t swaps;
    uint64_t uploaded_bytes;
    uint64_t staged_bytes;
    uint64_t downloaded_bytes;
} HostpinStats;
typedef struct {
    uint64_t device_address;
    uint64_t bytes;
} HostpinRange;
typedef struct {
    uint64_t experts;
    uint64_t bytes;
} HostpinTally;
typedef struct {
    size_t struct_size;
    HostpinTally total;
    HostpinTally vram;
    HostpinTally pinned;
    HostpinTally locked;
    HostpinTally pageable;
    HostpinTally file;
    double seconds;
    HostpinRoute route;
    HostpinStop stop;
    uint64_t chunks;
    uint64_t refusals;
    uint64_t cache_bytes;
    uint64_t ring_slots;
    size_t warning_count;
} HostpinFigures;
typedef struct {
    size_t struct_size;
    const char *message;
    const char *remedy;
    HostpinWarningKind kind;
    uint32_t reserved;
} HostpinWarning;
#ifdef __cplusplus
extern "C" {
#endif // __cplusplus
const char *hostpin_version(void);
uint32_t hostpin_api_version(void);
const char *hostpin_last_error(void);
HostpinStatus hostpin_set_log_callback(uint32_t max_level, HostpinLogFn callback, void *user_data);
HostpinStatus hostpin_device_count(const char *name, size_t *out);
HostpinStatus hostpin_device_info(const char *name, size_t index, HostpinDeviceInfo *out);
HostpinStatus hostpin_backend_open(const char *name, const char *device, HostpinBackend **out);
HostpinStatus hostpin_backend_adopt_cuda(void *context,
                                         const HostpinKeepAlive *keep_alive,
                                         HostpinBackend **out);
HostpinStatus hostpin_backend_adopt_hip(int32_t device,
                                        const HostpinKeepAlive *keep_alive,
                                        HostpinBackend **out);
HostpinStatus hostpin_backend_adopt_level_zero(void *driver,
                                               void *device,
                                               void *context,
                                               const HostpinKeepAlive *keep_alive,
                                               HostpinBackend **out);
HostpinStatus hostpin_backend_limit(const HostpinBackend *backend,
                                    const char *machine,
                                    HostpinBackend **out);
HostpinStatus hostpin_backend_info(const HostpinBackend *backend, HostpinDeviceInfo *out);
void hostpin_backend_release(HostpinBackend *backend);
HostpinStatus hostpin_timeline_host(HostpinTimeline **out);
HostpinStatus hostpin_timeline_adopt(const HostpinBackend *backend,
                                     void *stream,
                                     const HostpinKeepAlive *keep_alive,
                                     HostpinTimeline **out);
void hostpin_timeline_release(HostpinTimeline *timeline);
HostpinStatus hostpin_source_open(const char *path, uint32_t flags, HostpinSource **out);
HostpinStatus hostpin_source_create(const HostpinSourceInfo *info,
                                    const HostpinKeepAlive *keep_alive,
                                    HostpinSource **out);
HostpinStatus hostpin_source_experts(const HostpinSource *source,
                                     const HostpinExpertId **out,
                                     size_t *out_count);
HostpinStatus hostpin_source_part_count(const HostpinSource *source,
                                        HostpinExpertId id,
                                        uint32_t *out);
HostpinStatus hostpin_source_part_info(const HostpinSource *source,
                                       HostpinExpertId id,
                                       uint32_t part,
                                       HostpinPartInfo *out);
HostpinStatus hostpin_source_read(const HostpinSource *source,
                                  HostpinExpertId id,
                                  uint32_t part,
                                  uint64_t offset,
                                  void *into,
                                  size_t bytes);
void hostpin_source_release(HostpinSource *source);
HostpinStatus hostpin_profile_open(const HostpinSource *source,
                                   const char *path,
                                   HostpinProfile **out);
HostpinStatus hostpin_profile_create(const HostpinExpertId *ids,
                                     const double *uses,
                                     size_t count,
                                     HostpinProfile **out);
HostpinStatus hostpin_profile_save(const HostpinProfile *profile, const char *path);
void hostpin_profile_release(HostpinProfile *profile);
HostpinStatus hostpin_complement_load(const HostpinBackend *backend,
                                      const HostpinSource *source,
                                      const HostpinConfig *config,
                                      HostpinComplement **out);
HostpinStatus hostpin_complement_view(const HostpinComplement *complement,
                                      HostpinExpertId id,
                                      uint32_t part,
                                      HostpinView *out);
HostpinStatus hostpin_complement_report(const HostpinComplement *complement, HostpinReport **out);
void hostpin_complement_release(HostpinComplement *complement);
HostpinStatus hostpin_store_load(const HostpinBackend *backend,
                                 const HostpinSource *source,
                                 const HostpinConfig *config,
                                 HostpinStore **out);
HostpinStatus hostpin_store_advance(const HostpinStore *store);
HostpinStatus hostpin_store_end_token(const HostpinStore *store);
HostpinStatus hostpin_store_settle(const HostpinStore *store);
HostpinStatus hostpin_store_stats(const HostpinStore *store, HostpinStats *out);
HostpinStatus hostpin_store_report(const HostpinStore *store, HostpinReport **out);
HostpinStatus hostpin_store_profile(const HostpinStore *store, HostpinProfile **out);
void hostpin_store_release(HostpinStore *store);
HostpinStatus hostpin_store_lease(const HostpinStore *store,
                                  const HostpinExpertId *ids,
                                  size_t count,
                                  const HostpinTimeline *timeline,
                                  HostpinLease **out);
HostpinStatus hostpin_store_fetch(const HostpinStore *store,
                                  const HostpinExpertId *ids,
                                  size_t count,
                                  const HostpinTimeline *timeline,
                                  HostpinLease **out);
HostpinStatus hostpin_store_prefetch(const HostpinStore *store,
                                     const HostpinExpertId *ids,
                                     size_t count);
HostpinStatus hostpin_lease_view(const HostpinLease *lease,
                                 size_t position,
                                 uint32_t part,
                                 HostpinView *out);
void hostpin_lease_release(HostpinLease *lease);
HostpinStatus hostpin_store_lend(const HostpinStore *store,
                                 uint64_t bytes,
                                 const HostpinTimeline *timeline,
                                 HostpinLoan **out);
HostpinStatus hostpin_loan_ranges(const HostpinLoan *loan,
                                  const HostpinRange **out,
                                  size_t *out_count);
void hostpin_loan_release(HostpinLoan *loan);
HostpinStatus hostpin_report_figures(const HostpinReport *report, HostpinFigures *out);
HostpinStatus hostpin_report_warning(const HostpinReport *report,
                                     size_t index,
                                     HostpinWarning *out);
HostpinStatus hostpin_report_json(const HostpinReport *report, const char **out);
void hostpin_report_release(HostpinReport *report);
#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus
#ifdef __cplusplus
#define HOSTPIN_INIT(Type) ([] { Type s_ = {}; s_.struct_size = sizeof(Type); return s_; }())
#else
#define HOSTPIN_INIT(Type) ((Type){.struct_size = sizeof(Type)})
#endif
static inline HostpinOptional hostpin_some(uint64_t value) {
    HostpinOptional some = {value, 1};
    return some;
}
#endif // HOSTPIN_H
