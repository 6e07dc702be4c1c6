/* How the search rounds to each block type. The candidates were chosen by measuring error, KL and
 * time on real models. A type without an entry cannot be produced. */
#include "rounding.h"

static const SearchSettings settings[BLOCK_TYPES] = {
    [TYPE_q8_0] = {.plain = {{-127, 0.5f, 16}}, .calibrated = {{-127, 0.25f, 24}}},
    [TYPE_q4_0] = {.plain = {{-9, 0.2f, 12}, {6.6f, 0.3f, 4}},
                   .calibrated = {{-10, 0.1f, 32}, {6.3f, 0.125f, 16}}},
    [TYPE_q4_1] = {.plain = {{-0.3f, 0.3f, 4}, {-0.3f, 0.3f, 4}},
                   .calibrated = {{-0.5f, 0.2f, 8}, {-0.5f, 0.2f, 8}}},
    [TYPE_q5_0] = {.plain = {{-17, 0.25f, 14}, {14.5f, 0.3f, 4}},
                   .calibrated = {{-18, 0.125f, 36}, {14, 0.2f, 12}}},
    [TYPE_q5_1] = {.plain = {{-0.6f, 0.3f, 4}, {-0.6f, 0.3f, 4}},
                   .calibrated = {{-0.8f, 0.2f, 8}, {-0.8f, 0.2f, 8}}},
    [TYPE_iq4_nl] = {.plain = {{-143, 4, 12}, {93, 4, 10}},
                     .calibrated = {{-151, 2, 26}, {87, 2, 22}}, .emphasis = 2},
    [TYPE_q2_K] = {.plain = {{-0.3f, 0.3f, 4}, {-0.3f, 0.3f, 4}},
                   .calibrated = {{-0.3f, 0.2f, 6}, {-0.3f, 0.2f, 8}}, .radius = 1},
    [TYPE_q3_K] = {.plain = {{-5, 0.25f, 9}, {2.7f, 0.3f, 4}},
                   .calibrated = {{-5.5f, 0.125f, 20}, {2.5f, 0.125f, 12}}, .radius = 1},
    [TYPE_q4_K] = {.plain = {{-0.3f, 0.3f, 4}, {-0.3f, 0.3f, 4}},
                   .calibrated = {{-0.5f, 0.2f, 8}, {-0.5f, 0.2f, 8}}, .radius = 1},
    [TYPE_q5_K] = {.plain = {{-0.6f, 0.3f, 4}, {-0.6f, 0.3f, 4}},
                   .calibrated = {{-0.8f, 0.2f, 8}, {-0.8f, 0.2f, 8}}, .radius = 1},
    [TYPE_q6_K] = {.plain = {{-32.7f, 0.35f, 14}},
                   .calibrated = {{-33.5f, 0.25f, 28}, {30, 0.4f, 4}}, .radius = 2},
    [TYPE_iq4_xs] = {.plain = {{-143, 4, 12}, {93, 4, 10}},
                     .calibrated = {{-151, 2, 26}, {87, 2, 22}}, .radius = 1, .emphasis = 2},
    [TYPE_iq2_xxs] = {.by_mean = 0.0357f, .by_peak = 0.00884f},
    [TYPE_iq2_xs] = {.by_mean = 0.0285f, .by_peak = 0.0105f},
    [TYPE_iq2_s] = {.by_mean = 0.028f, .by_peak = 0.0107f},
    [TYPE_iq3_xxs] = {.by_mean = 0.0277f, .by_peak = 0.0226f},
    [TYPE_iq3_s] = {.by_mean = 0.0567f, .by_peak = 0.0467f},
};

/* Signed bytes leave out -128, as GGUF's own quantiser does. */
static Range code_range(ScalarCodes codes) {
    unsigned bits = codes.low.bits + codes.high.bits;
    if (bits == 8) return (Range){-INT8_MAX, INT8_MAX};
    return (Range){-codes.zero, (1 << bits) - 1 - codes.zero};
}

static Range multiple_range(const BlockType *type) {
    if (!has_multiples(type)) return (Range){1, 1};
    MultipleField field = scale_multiple_field(type, 0);
    unsigned bits = field.low.count + field.high.count;
    if (bits == 8) return (Range){INT8_MIN, INT8_MAX};
    return (Range){-field.zero, (1 << bits) - 1 - field.zero};
}

bool init_search(BlockTypeId id, Search *search) {
    const BlockType *type = &block_types[id];
    *search = (Search){
        .type = type,
        .weights = type->weights,
        .group = (int)weights_per_scale(type),
        .levels = has_grid(type)      ? GRID
                  : type->codes.table ? IQ4_TABLE
                  : has_offsets(type) ? WITH_OFFSET
                                      : SYMMETRIC,
        .codes = code_range(type->codes),
        .multiples = multiple_range(type),
        .settings = settings[id],
    };
    if (has_grid(type)) arrange_grid(type, &search->grid);
    return has_grid(type) || settings[id].plain.low_end.count != 0;
}
