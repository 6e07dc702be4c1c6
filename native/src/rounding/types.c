/* The block types that can be produced. Their layouts are GGUF's. The candidates were chosen by
 * measuring error, KL and time on real models. */
#include "rounding.h"

#define ONE_GROUP(size) .weights = 32, .group = 32, .bytes = size, .multiples = {1, 1, 0}
#define GROUPS_OF(count, size) .weights = 256, .group = count, .bytes = size

/* Six bits for each of eight scales and eight offsets, in twelve bytes from byte 4. */
#define SIX_BIT_MULTIPLES                                                                          \
    {MULTIPLES, 4, 0, 6, 4, 0, 4}, {MULTIPLES + 8, 4, 0, 6, 8, 0, 4},                              \
        {MULTIPLES + 4, 4, 0, 4, 12, 0, 4}, {MULTIPLES + 12, 4, 0, 4, 12, 4, 4},                   \
        {MULTIPLES + 4, 4, 4, 2, 4, 6, 4}, {MULTIPLES + 12, 4, 4, 2, 8, 6, 4}

/* Fields are {first, count, shift, bits, byte, bit, run}. */
const BlockType block_types[] = {
    {"q8_0", ONE_GROUP(34), .levels = EVEN, .codes = {-127, 127, 0},
     .fields = {{0, 32, 0, 8, 2, 0, 32}},
     .plain = {{-127, 0.5f, 16}},
     .calibrated = {{-127, 0.25f, 24}}},
    {"q4_0", ONE_GROUP(18), .levels = EVEN, .codes = {-8, 7, 8},
     .fields = {{0, 32, 0, 4, 2, 0, 16}},
     .plain = {{-9, 0.2f, 12}, {6.6f, 0.3f, 4}},
     .calibrated = {{-10, 0.1f, 32}, {6.3f, 0.125f, 16}}},
    {"q5_0", ONE_GROUP(22), .levels = EVEN, .codes = {-16, 15, 16},
     .fields = {{0, 32, 0, 4, 6, 0, 16}, {0, 32, 4, 1, 2, 0, 1}},
     .plain = {{-17, 0.25f, 14}, {14.5f, 0.3f, 4}},
     .calibrated = {{-18, 0.125f, 36}, {14, 0.2f, 12}}},
    {"iq4_nl", ONE_GROUP(18), .levels = TABLE, .codes = {0, 15, 0},
     .fields = {{0, 32, 0, 4, 2, 0, 16}},
     .plain = {{-143, 4, 12}, {93, 4, 10}},
     .calibrated = {{-151, 2, 26}, {87, 2, 22}}, .emphasis = 2},
    {"q4_1", ONE_GROUP(20), .levels = SHIFTED, .codes = {0, 15, 0}, .offset_at = 2,
     .fields = {{0, 32, 0, 4, 4, 0, 16}},
     .plain = {{-0.3f, 0.3f, 4}, {-0.3f, 0.3f, 4}},
     .calibrated = {{-0.5f, 0.2f, 8}, {-0.5f, 0.2f, 8}}},
    {"q5_1", ONE_GROUP(24), .levels = SHIFTED, .codes = {0, 31, 0}, .offset_at = 2,
     .fields = {{0, 32, 0, 4, 8, 0, 16}, {0, 32, 4, 1, 4, 0, 1}},
     .plain = {{-0.6f, 0.3f, 4}, {-0.6f, 0.3f, 4}},
     .calibrated = {{-0.8f, 0.2f, 8}, {-0.8f, 0.2f, 8}}},
    {"q2_K", GROUPS_OF(16, 84), .levels = SHIFTED, .codes = {0, 3, 0}, .multiples = {0, 15, 0},
     .scale_at = 80, .offset_at = 82,
     .fields = {{0, 256, 0, 2, 16, 0, 32}, {MULTIPLES, 32, 0, 4, 0, 0, 16}},
     .plain = {{-0.3f, 0.3f, 4}, {-0.3f, 0.3f, 4}},
     .calibrated = {{-0.3f, 0.2f, 6}, {-0.3f, 0.2f, 8}}, .neighbours = 1},
    {"q3_K", GROUPS_OF(16, 110), .levels = EVEN, .codes = {-4, 3, 4}, .multiples = {-32, 31, 32},
     .scale_at = 108,
     .fields = {{0, 256, 0, 2, 32, 0, 32}, {0, 256, 2, 1, 0, 0, 32},
                {MULTIPLES, 16, 0, 4, 96, 0, 8}, {MULTIPLES, 16, 4, 2, 104, 0, 4}},
     .plain = {{-5, 0.25f, 9}, {2.7f, 0.3f, 4}},
     .calibrated = {{-5.5f, 0.125f, 20}, {2.5f, 0.125f, 12}}, .neighbours = 1},
    {"q4_K", GROUPS_OF(32, 144), .levels = SHIFTED, .codes = {0, 15, 0}, .multiples = {0, 63, 0},
     .offset_at = 2,
     .fields = {{0, 256, 0, 4, 16, 0, 32}, SIX_BIT_MULTIPLES},
     .plain = {{-0.3f, 0.3f, 4}, {-0.3f, 0.3f, 4}},
     .calibrated = {{-0.5f, 0.2f, 8}, {-0.5f, 0.2f, 8}}, .neighbours = 1},
    {"q5_K", GROUPS_OF(32, 176), .levels = SHIFTED, .codes = {0, 31, 0}, .multiples = {0, 63, 0},
     .offset_at = 2,
     .fields = {{0, 256, 0, 4, 48, 0, 32}, {0, 256, 4, 1, 16, 0, 32}, SIX_BIT_MULTIPLES},
     .plain = {{-0.6f, 0.3f, 4}, {-0.6f, 0.3f, 4}},
     .calibrated = {{-0.8f, 0.2f, 8}, {-0.8f, 0.2f, 8}}, .neighbours = 1},
    {"q6_K", GROUPS_OF(16, 210), .levels = EVEN, .codes = {-32, 31, 32},
     .multiples = {-128, 127, 0}, .scale_at = 208,
     .fields = {{0, 256, 0, 4, 0, 0, 64}, {0, 256, 4, 2, 128, 0, 32},
                {MULTIPLES, 16, 0, 8, 192, 0, 16}},
     .plain = {{-32.7f, 0.35f, 14}},
     .calibrated = {{-33.5f, 0.25f, 28}, {30, 0.4f, 4}}, .neighbours = 2},
    {"iq4_xs", GROUPS_OF(32, 136), .levels = TABLE, .codes = {0, 15, 0},
     .multiples = {-32, 31, 32},
     .fields = {{0, 256, 0, 4, 8, 0, 16}, {MULTIPLES, 8, 0, 4, 4, 0, 1},
                {MULTIPLES, 8, 4, 2, 2, 0, 1}},
     .plain = {{-143, 4, 12}, {93, 4, 10}},
     .calibrated = {{-151, 2, 26}, {87, 2, 22}}, .neighbours = 1, .emphasis = 2},
};

const size_t block_type_count = sizeof block_types / sizeof *block_types;
