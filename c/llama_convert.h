/* A reader of llama-convert's files, format version 1 (docs/format.md). MIT licence.
 *
 * C99 or C++, with nothing to link. It allocates nothing, does no I/O and keeps no state of its
 * own. Buffers may have any alignment, and must not change while an lcv_file refers to them.
 *
 * Once a file is open, every name, plane and piece that it reports lies within the file.
 * Never checked: duplicate names (a search gives the first), the metadata's JSON, the content id,
 * and whether an asset's name is safe in a path. Checksums need an lcv_digest_fn.
 *
 * Names that begin with lcv_i_ or LCV_I_ are internal.
 */
#ifndef LLAMA_CONVERT_H
#define LLAMA_CONVERT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define LCV_VERSION 1
#define LCV_HEADER_BYTES 256
#define LCV_DIGEST_BYTES 16
#define LCV_MAX_RANK 16
#define LCV_NONE 0xffffffffu /* no expert layer, no expert number or no record */

typedef enum {
    LCV_OK = 0,
    /* The file is damaged, or is not one of llama-convert's. */
    LCV_BAD_MAGIC,
    LCV_TRUNCATED,
    LCV_TRAILING_BYTES,
    LCV_BAD_VERSION,
    LCV_BAD_LABEL,
    LCV_OVER_LIMIT,
    LCV_BAD_INDEX,
    LCV_BAD_SHAPE,
    LCV_BAD_FORM_FLAGS,
    LCV_BAD_TILING,
    LCV_BAD_NAME,
    LCV_BAD_FORM,
    LCV_BAD_SIZE,
    LCV_BAD_ALIGNMENT,
    LCV_BAD_OFFSET,
    LCV_BAD_PIECES,
    LCV_BAD_TIE,
    LCV_BAD_EXPERT,
    LCV_BAD_MULTIPLIER,
    LCV_BAD_HEADER_CHECKSUM,
    LCV_BAD_INDEX_CHECKSUM,
    LCV_BAD_DATA_CHECKSUM,
    LCV_BAD_PADDING,
    /* The call was wrong: lcv_verify needs a digest function and a file from lcv_open. */
    LCV_CANNOT_VERIFY,
    /* The file is newer than this reader: see lcv_needs_upgrade. */
    LCV_UPGRADE_VERSION = 100,
    LCV_UPGRADE_FLAG,
    LCV_UPGRADE_DTYPE,
    LCV_UPGRADE_LAYOUT,
    LCV_UPGRADE_KIND,
    LCV_UPGRADE_FORM_FLAG
} lcv_status;

typedef enum { LCV_PLAIN, LCV_PACKED, LCV_OPAQUE } lcv_family;

/* Writes XXH3-128 (seed 0, canonical order) of `first` followed by `second`, which may be empty. */
typedef void (*lcv_digest_fn)(const void *first, size_t first_size, const void *second,
                              size_t second_size, uint8_t digest[LCV_DIGEST_BYTES]);

typedef struct {
    char dtype[24 + 1], layout[16 + 1], kind[8 + 1];
    uint8_t content_id[LCV_DIGEST_BYTES], parent_id[LCV_DIGEST_BYTES];
    uint64_t file_size;
    size_t index_end; /* the bytes that the header and the index take together */
    uint32_t tensor_count, asset_count;
    uint32_t bad_record; /* after a failure, the record at fault, or LCV_NONE */

    /* Internal. */
    const uint8_t *whole; /* NULL unless the buffer holds the data too */
    const uint8_t *records, *forms, *digests, *names;
    uint32_t record_count, form_count, piece_count;
    size_t names_size;
} lcv_file;

/* A tensor, an asset or the metadata. */
typedef struct {
    const char *name;    /* UTF-8, within the buffer; it may hold control codes */
    const uint8_t *data; /* `size` bytes; NULL if only the index was opened */
    uint64_t offset, size;

    char dtype[24 + 1];
    lcv_family family;
    uint32_t rank;
    uint64_t shape[LCV_MAX_RANK]; /* of a packed tensor: (..., outputs, inputs) */
    bool transposed;              /* the model's code has the last two axes the other way round */
    bool stacked;                 /* the first axis counts experts */
    uint32_t tile_rows, tile_run; /* (1, 0) is row-major */

    /* Slab s starts at s * stride. It is units * unit_bytes of data, then units * side_bytes of
     * scales or row sums. A packed tensor's unit is a row. */
    uint64_t slabs, stride, units, unit_bytes, side_bytes;

    uint32_t owner; /* the number of the tensor whose bytes these are: its own, unless tied */
    uint32_t expert_layer, expert_number;
    float multiplier, activation_multiplier; /* zero unless the type has them */

    /* Internal. */
    uint32_t form, first_piece;
    int scheme;
} lcv_tensor;

/* ---- Internals: fields and types ---- */

enum {
    LCV_I_RECORD_BYTES = 64,
    LCV_I_FORM_BYTES = 160,
    LCV_I_SIGNED_BYTES = LCV_HEADER_BYTES - LCV_DIGEST_BYTES,
    LCV_I_LINE = 64,
    LCV_I_PAGE = 4096,
    LCV_I_ROW_GROUP = 16,
    LCV_I_SCALE_BYTES = 2,
    LCV_I_ROW_SUM_BYTES = 4,
    LCV_I_PIECE_BYTES = 1 << 20,
    LCV_I_TRANSPOSED = 1,
    LCV_I_STACKED = 2,
    LCV_I_MAX_RECORDS = 1 << 21,
    LCV_I_MAX_INDEX_BYTES = 1 << 28,
    LCV_I_MAX_NAME_BYTES = 4096,
    LCV_I_MAX_ELEMENT_BYTES = 1 << 20,
    LCV_I_MAX_PACKED_ROW = 1 << 17,
    LCV_I_MAX_METADATA_BYTES = 1 << 27
};
#define LCV_I_MAX_ELEMENTS ((uint64_t)1 << 42)

/* How a type is stored. Each scheme from LCV_I_INTGEMM on adds to the one before it. */
enum { LCV_I_PLAIN, LCV_I_OPAQUE, LCV_I_SCALED, LCV_I_INTGEMM, LCV_I_SHIFTED, LCV_I_ALPHA };

typedef struct {
    int scheme;
    uint64_t elements, bytes; /* of one block, without its scale */
} lcv_i_type;

typedef struct {
    const char *name;
    uint8_t scaled[2], intgemm[2]; /* tile rows, tile run */
} lcv_i_layout;

static inline uint32_t lcv_i_u32(const uint8_t *at) {
    return (uint32_t)at[0] | (uint32_t)at[1] << 8 | (uint32_t)at[2] << 16 | (uint32_t)at[3] << 24;
}

static inline uint64_t lcv_i_u64(const uint8_t *at) {
    return lcv_i_u32(at) | (uint64_t)lcv_i_u32(at + 4) << 32;
}

static inline float lcv_i_f32(const uint8_t *at) {
    uint32_t bits = lcv_i_u32(at);
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint64_t lcv_i_up(uint64_t value, uint64_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

static inline bool lcv_i_is_zero(const uint8_t *bytes, uint64_t start, uint64_t end) {
    for (; start < end; start++)
        if (bytes[(size_t)start]) return false;
    return true;
}

/* `text` has room for a field of its own size less the NUL. */
static inline bool lcv_i_read_label(const uint8_t *at, char *text, size_t room) {
    size_t length = 0;
    for (; length < room - 1 && at[length] > ' ' && at[length] <= '~'; length++)
        text[length] = (char)at[length];
    text[length] = '\0';
    return length > 0 && lcv_i_is_zero(at, length, room - 1);
}

/* Whether `word` is one of `words`, each of which is followed by a space. */
static inline bool lcv_i_is_among(const char *word, size_t length, const char *words) {
    for (const char *end; (end = strchr(words, ' ')) != NULL; words = end + 1)
        if ((size_t)(end - words) == length && memcmp(words, word, length) == 0) return true;
    return false;
}

/* Skips up to nine digits without a leading zero, and gives their value, or 0. */
static inline uint64_t lcv_i_take_number(const char **text) {
    uint64_t value = 0;
    if (**text == '0') return 0;
    for (int digits = 0; digits < 9 && **text >= '0' && **text <= '9'; digits++)
        value = value * 10 + (uint64_t)(*(*text)++ - '0');
    return value;
}

static inline bool lcv_i_is_time(const char *name) {
    if ((name[0] != 'M' && name[0] != 'm') || name[1] != '8') return false;
    if (name[2] != '[') return name[2] == '\0';
    const char *unit = name + 3;
    if (lcv_i_take_number(&unit) == 1) return false;
    size_t length = strcspn(unit, "]");
    return strcmp(unit + length, "]") == 0 &&
           lcv_i_is_among(unit, length, "Y M W D h m s ms us ns ps fs as ");
}

static inline bool lcv_i_find_type(const char *name, lcv_i_type *type) {
    static const struct {
        const char *names;
        lcv_i_type type;
    } types[] = {
        {"i32 u32 f32 c32 ", {LCV_I_PLAIN, 1, 4}},
        {"i16 u16 f16 bf16 ", {LCV_I_PLAIN, 1, 2}},
        {"q8_0 ", {LCV_I_SCALED, 32, 32}},
        {"q4_0 ", {LCV_I_SCALED, 32, 16}},
        {"bool i8 u8 f4_e2m1fn_x2 f8_e3m4 f8_e4m3 f8_e4m3b11fnuz f8_e4m3fn f8_e4m3fnuz f8_e5m2 "
         "f8_e5m2fnuz f8_e8m0fnu ",
         {LCV_I_PLAIN, 1, 1}},
        {"i64 u64 f64 c64 ", {LCV_I_PLAIN, 1, 8}},
        {"c128 ", {LCV_I_PLAIN, 1, 16}},
        {"intgemm8 ", {LCV_I_INTGEMM, 1, 1}},
        {"intgemm16 ", {LCV_I_INTGEMM, 1, 2}},
        {"intgemm8shifted ", {LCV_I_SHIFTED, 1, 1}},
        {"intgemm8shiftedAlpha ", {LCV_I_ALPHA, 1, 1}},
        {"mxfp4 ", {LCV_I_OPAQUE, 32, 17}},
        {"iq4_nl ", {LCV_I_OPAQUE, 32, 18}},
        {"q4_1 ", {LCV_I_OPAQUE, 32, 20}},
        {"q5_0 ", {LCV_I_OPAQUE, 32, 22}},
        {"q5_1 ", {LCV_I_OPAQUE, 32, 24}},
        {"q2_0 ", {LCV_I_OPAQUE, 64, 18}},
        {"nvfp4 ", {LCV_I_OPAQUE, 64, 36}},
        {"q1_0 ", {LCV_I_OPAQUE, 128, 18}},
        {"iq1_s ", {LCV_I_OPAQUE, 256, 50}},
        {"tq1_0 ", {LCV_I_OPAQUE, 256, 54}},
        {"iq1_m ", {LCV_I_OPAQUE, 256, 56}},
        {"iq2_xxs tq2_0 ", {LCV_I_OPAQUE, 256, 66}},
        {"iq2_xs ", {LCV_I_OPAQUE, 256, 74}},
        {"iq2_s ", {LCV_I_OPAQUE, 256, 82}},
        {"q2_K ", {LCV_I_OPAQUE, 256, 84}},
        {"iq3_xxs ", {LCV_I_OPAQUE, 256, 98}},
        {"q3_K iq3_s ", {LCV_I_OPAQUE, 256, 110}},
        {"iq4_xs ", {LCV_I_OPAQUE, 256, 136}},
        {"q4_K ", {LCV_I_OPAQUE, 256, 144}},
        {"q5_K ", {LCV_I_OPAQUE, 256, 176}},
        {"q6_K ", {LCV_I_OPAQUE, 256, 210}},
        {"q8_K ", {LCV_I_OPAQUE, 256, 292}},
    };
    size_t length = strlen(name);
    for (size_t i = 0; i < sizeof types / sizeof types[0]; i++) {
        *type = types[i].type;
        if (lcv_i_is_among(name, length, types[i].names)) return true;
    }
    type->scheme = LCV_I_PLAIN;
    type->elements = 1;
    type->bytes = 8;
    if (name[0] != 'S' && name[0] != 'U') return lcv_i_is_time(name);
    const char *rest = name + 1;
    type->bytes = lcv_i_take_number(&rest) * (name[0] == 'U' ? 4u : 1u);
    return type->bytes > 0 && type->bytes <= LCV_I_MAX_ELEMENT_BYTES && *rest == '\0';
}

static inline const lcv_i_layout *lcv_i_find_layout(const char *name) {
    static const lcv_i_layout layouts[] = {
        {"portable", {1, 0}, {1, 0}},
        {"ssse3", {4, 4}, {8, 16}},
        {"avx2", {8, 4}, {8, 32}},
        {"avx512", {16, 4}, {8, 64}},
    };
    for (size_t i = 0; i < sizeof layouts / sizeof layouts[0]; i++)
        if (strcmp(name, layouts[i].name) == 0) return &layouts[i];
    return NULL;
}

/* Refuses overlong forms, surrogates and code points past U+10FFFF. */
static inline bool lcv_i_is_utf8(const uint8_t *text, size_t size) {
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    for (size_t at = 0; at < size;) {
        uint32_t point = text[at++];
        if (point < 0x80) continue;
        size_t more = point >= 0xf0 ? 3u : point >= 0xe0 ? 2u : 1u;
        if (point < 0xc0 || point >= 0xf8 || more > size - at) return false;
        point &= 0x3fu >> more;
        for (size_t i = 0; i < more; i++, at++) {
            if ((text[at] & 0xc0) != 0x80) return false;
            point = point << 6 | (text[at] & 0x3fu);
        }
        if (point < least[more] || point > 0x10ffff || (point >= 0xd800 && point <= 0xdfff))
            return false;
    }
    return true;
}

static inline bool lcv_i_matches(lcv_digest_fn digest, const uint8_t *first, size_t first_size,
                                 const uint8_t *second, size_t second_size, const uint8_t *stored) {
    uint8_t found[LCV_DIGEST_BYTES];
    digest(first, first_size, second, second_size, found);
    return memcmp(found, stored, sizeof found) == 0;
}

/* ---- Internals: forms ---- */

static inline lcv_status lcv_i_check_shape(const lcv_tensor *tensor, const lcv_i_type *type) {
    bool packed = tensor->family == LCV_PACKED, empty = false;
    uint64_t elements = 1;
    for (uint32_t axis = 0; axis < LCV_MAX_RANK; axis++) {
        uint64_t length = tensor->shape[axis];
        if (axis >= tensor->rank && length) return LCV_BAD_SHAPE;
        if (length > LCV_I_MAX_ELEMENTS / elements) return LCV_OVER_LIMIT;
        if (length) elements *= length;
        if (axis < tensor->rank && !length) empty = true;
    }
    if (tensor->family != LCV_PLAIN) {
        if (tensor->rank == 0 || empty) return LCV_BAD_SHAPE;
        if (tensor->shape[tensor->rank - 1] % type->elements) return LCV_BAD_SHAPE;
        if (packed && tensor->shape[tensor->rank - 1] > LCV_I_MAX_PACKED_ROW) return LCV_OVER_LIMIT;
    }
    if (tensor->transposed && (tensor->family == LCV_PLAIN || tensor->rank < 2))
        return LCV_BAD_FORM_FLAGS;
    if (tensor->stacked && (empty || (packed ? tensor->rank != 3 : tensor->rank < 2)))
        return LCV_BAD_FORM_FLAGS;
    return LCV_OK;
}

/* Nothing overflows: 2^42 elements take at most 2^20 bytes each, padding included. */
static inline void lcv_i_measure(lcv_tensor *tensor, const lcv_i_type *type) {
    const uint64_t *shape = tensor->shape;
    uint32_t rank = tensor->rank;
    uint64_t alignment = 1;
    tensor->slabs = 1;
    tensor->side_bytes = 0;
    if (tensor->family == LCV_PACKED) {
        uint64_t blocks = shape[rank - 1] / type->elements;
        for (uint32_t axis = 0; axis + 2 < rank; axis++) tensor->slabs *= shape[axis];
        tensor->units = lcv_i_up(rank > 1 ? shape[rank - 2] : 1, LCV_I_ROW_GROUP);
        tensor->unit_bytes = blocks * type->bytes;
        if (type->scheme == LCV_I_SCALED) tensor->side_bytes = blocks * LCV_I_SCALE_BYTES;
        else tensor->unit_bytes = lcv_i_up(tensor->unit_bytes, LCV_I_LINE);
        if (type->scheme >= LCV_I_SHIFTED) tensor->side_bytes = LCV_I_ROW_SUM_BYTES;
        alignment = LCV_I_LINE;
    } else {
        uint64_t elements = 1;
        for (uint32_t axis = 0; axis < rank; axis++) elements *= shape[axis];
        if (tensor->stacked) tensor->slabs = shape[0];
        tensor->units = elements / tensor->slabs / type->elements;
        tensor->unit_bytes = type->bytes;
    }
    if (tensor->stacked) alignment = LCV_I_PAGE;
    tensor->stride = lcv_i_up(tensor->units * (tensor->unit_bytes + tensor->side_bytes), alignment);
    tensor->size = tensor->slabs * tensor->stride;
}

/* Checks a form, and fills in the tensor's type, shape, tiling and geometry. */
static inline lcv_status lcv_i_read_form(const lcv_file *file, uint32_t form, lcv_tensor *tensor) {
    static const uint8_t row_major[2] = {1, 0};
    const uint8_t *at = file->forms + (size_t)form * LCV_I_FORM_BYTES;
    lcv_i_type type;
    if (!lcv_i_read_label(at, tensor->dtype, sizeof tensor->dtype)) return LCV_BAD_LABEL;
    if (!lcv_i_find_type(tensor->dtype, &type)) return LCV_UPGRADE_DTYPE;
    if (at[25] & ~(LCV_I_TRANSPOSED | LCV_I_STACKED)) return LCV_UPGRADE_FORM_FLAG;
    if (at[24] > LCV_MAX_RANK) return LCV_OVER_LIMIT;

    tensor->form = form;
    tensor->scheme = type.scheme;
    tensor->family = type.scheme == LCV_I_PLAIN    ? LCV_PLAIN
                     : type.scheme == LCV_I_OPAQUE ? LCV_OPAQUE
                                                   : LCV_PACKED;
    tensor->rank = at[24];
    tensor->transposed = (at[25] & LCV_I_TRANSPOSED) != 0;
    tensor->stacked = (at[25] & LCV_I_STACKED) != 0;
    tensor->tile_rows = at[26];
    tensor->tile_run = at[27];
    for (size_t axis = 0; axis < LCV_MAX_RANK; axis++)
        tensor->shape[axis] = lcv_i_u64(at + 32 + 8 * axis);
    lcv_status status = lcv_i_check_shape(tensor, &type);
    if (status != LCV_OK) return status;

    const lcv_i_layout *layout = lcv_i_find_layout(file->layout);
    const uint8_t *tiling = row_major;
    if (tensor->family == LCV_PACKED)
        tiling = type.scheme == LCV_I_SCALED ? layout->scaled : layout->intgemm;
    if (tensor->tile_rows != tiling[0] || tensor->tile_run != tiling[1]) return LCV_BAD_TILING;
    lcv_i_measure(tensor, &type);
    return LCV_OK;
}

static inline uint64_t lcv_i_piece_units(const lcv_tensor *tensor) {
    uint64_t group = tensor->family == LCV_PACKED ? LCV_I_ROW_GROUP : 1;
    uint64_t groups = LCV_I_PIECE_BYTES / (group * tensor->unit_bytes);
    return (groups ? groups : 1) * group;
}

/* ---- Internals: records ---- */

static inline const uint8_t *lcv_i_record(const lcv_file *file, uint32_t number) {
    return file->records + (size_t)number * LCV_I_RECORD_BYTES;
}

/* Fills in all but the two pointers, which would be invalid until the record has been checked. */
static inline lcv_status lcv_i_read_record(const lcv_file *file, uint32_t number,
                                           lcv_tensor *tensor) {
    const uint8_t *at = lcv_i_record(file, number);
    uint32_t form = lcv_i_u32(at + 20);
    memset(tensor, 0, sizeof *tensor);
    if (form >= file->form_count) return LCV_BAD_FORM;
    tensor->offset = lcv_i_u64(at);
    tensor->first_piece = lcv_i_u32(at + 24);
    tensor->owner = lcv_i_u32(at + 28);
    tensor->expert_layer = lcv_i_u32(at + 32);
    tensor->expert_number = lcv_i_u32(at + 36);
    tensor->multiplier = lcv_i_f32(at + 40);
    tensor->activation_multiplier = lcv_i_f32(at + 44);
    return lcv_i_read_form(file, form, tensor);
}

static inline const char *lcv_i_name(const lcv_file *file, uint32_t number) {
    return (const char *)file->names + lcv_i_u32(lcv_i_record(file, number) + 16);
}

static inline bool lcv_i_get(const lcv_file *file, uint32_t number, lcv_tensor *tensor) {
    if (number >= file->record_count || lcv_i_read_record(file, number, tensor) != LCV_OK)
        return false;
    tensor->name = lcv_i_name(file, number);
    tensor->data = file->whole ? file->whole + (size_t)tensor->offset : NULL;
    return true;
}

static inline bool lcv_i_find(const lcv_file *file, uint32_t first, uint32_t count,
                              const char *name, lcv_tensor *tensor) {
    for (uint32_t number = first; number < first + count; number++)
        if (strcmp(lcv_i_name(file, number), name) == 0) return lcv_i_get(file, number, tensor);
    return false;
}

/* Works on the bits, so that -ffast-math cannot let a NaN through. */
static inline bool lcv_i_is_multiplier(const uint8_t *at, bool needed) {
    const uint32_t bits = lcv_i_u32(at), infinity = 0x7f800000;
    return needed ? bits > 0 && bits < infinity : bits == 0;
}

/* Where the next record's name, bytes and digests are due. */
typedef struct {
    size_t name;
    uint64_t offset, piece;
} lcv_i_cursor;

static inline lcv_status lcv_i_check_name(const lcv_file *file, uint32_t number,
                                          lcv_i_cursor *next) {
    if (lcv_i_u32(lcv_i_record(file, number) + 16) != next->name) return LCV_BAD_NAME;
    const uint8_t *name = file->names + next->name;
    const uint8_t *end = (const uint8_t *)memchr(name, 0, file->names_size - next->name);
    if (!end) return LCV_BAD_NAME;
    size_t length = (size_t)(end - name);
    if (length > LCV_I_MAX_NAME_BYTES) return LCV_OVER_LIMIT;
    next->name += length + 1;
    return lcv_i_is_utf8(name, length) ? LCV_OK : LCV_BAD_NAME;
}

static inline bool lcv_i_is_sound_tie(const lcv_file *file, uint32_t number,
                                      const lcv_tensor *tensor) {
    lcv_tensor owner;
    if (number >= file->tensor_count || tensor->owner > number) return false;
    if (lcv_i_read_record(file, tensor->owner, &owner) != LCV_OK) return false;
    const uint8_t *own = lcv_i_record(file, number), *other = lcv_i_record(file, tensor->owner);
    return owner.owner == tensor->owner && owner.offset == tensor->offset &&
           owner.form == tensor->form && owner.first_piece == tensor->first_piece &&
           owner.expert_layer == LCV_NONE && tensor->expert_layer == LCV_NONE &&
           memcmp(own + 40, other + 40, 8) == 0; /* the two multipliers */
}

static inline lcv_status lcv_i_check_record(const lcv_file *file, uint32_t number,
                                            lcv_i_cursor *next) {
    const uint8_t *at = lcv_i_record(file, number);
    lcv_tensor tensor;
    lcv_status status = lcv_i_check_name(file, number, next);
    if (status == LCV_OK) status = lcv_i_read_record(file, number, &tensor);
    if (status != LCV_OK) return status;

    bool is_tensor = number < file->tensor_count;
    if (!is_tensor && (strcmp(tensor.dtype, "u8") != 0 || tensor.rank != 1)) return LCV_BAD_FORM;
    if (lcv_i_u64(at + 8) != tensor.size) return LCV_BAD_SIZE;
    if (number == file->record_count - 1 && tensor.size > LCV_I_MAX_METADATA_BYTES)
        return LCV_OVER_LIMIT;
    if (!lcv_i_is_multiplier(at + 40, tensor.scheme >= LCV_I_INTGEMM) ||
        !lcv_i_is_multiplier(at + 44, tensor.scheme == LCV_I_ALPHA))
        return LCV_BAD_MULTIPLIER;

    bool is_expert = tensor.expert_layer != LCV_NONE, numbered = tensor.expert_number != LCV_NONE;
    if (is_expert ? !is_tensor || numbered == tensor.stacked : numbered || tensor.stacked)
        return LCV_BAD_EXPERT;
    if (tensor.offset % (is_expert ? LCV_I_PAGE : LCV_I_LINE)) return LCV_BAD_ALIGNMENT;
    if (tensor.owner != number)
        return lcv_i_is_sound_tie(file, number, &tensor) ? LCV_OK : LCV_BAD_TIE;

    if (tensor.offset < next->offset || tensor.offset > file->file_size ||
        tensor.size > file->file_size - tensor.offset)
        return LCV_BAD_OFFSET;
    if (tensor.first_piece != next->piece) return LCV_BAD_PIECES;
    uint64_t piece_units = lcv_i_piece_units(&tensor);
    next->offset = tensor.offset + tensor.size;
    next->piece += tensor.slabs * (lcv_i_up(tensor.units, piece_units) / piece_units);
    return LCV_OK;
}

/* `front` holds at least index_end bytes. */
static inline lcv_status lcv_i_read_index(lcv_file *file, const uint8_t *front,
                                          lcv_digest_fn digest) {
    file->records = front + LCV_HEADER_BYTES;
    file->forms = file->records + (size_t)file->record_count * LCV_I_RECORD_BYTES;
    file->digests = file->forms + (size_t)file->form_count * LCV_I_FORM_BYTES;
    file->names = file->digests + (size_t)file->piece_count * LCV_DIGEST_BYTES;
    if (digest && !lcv_i_matches(digest, file->records, file->index_end - LCV_HEADER_BYTES, front,
                                 0, front + 144))
        return LCV_BAD_INDEX_CHECKSUM;

    for (uint32_t form = 0; form < file->form_count; form++) {
        lcv_tensor unused;
        lcv_status status = lcv_i_read_form(file, form, &unused);
        if (status != LCV_OK) return status;
    }
    lcv_i_cursor next = {0, file->index_end, 0};
    for (uint32_t number = 0; number < file->record_count; number++) {
        lcv_status status = lcv_i_check_record(file, number, &next);
        if (status != LCV_OK) {
            file->bad_record = number;
            return status;
        }
    }
    if (next.name != file->names_size) return LCV_BAD_NAME;
    return next.piece == file->piece_count ? LCV_OK : LCV_BAD_PIECES;
}

static inline lcv_status lcv_i_read_header(lcv_file *file, const uint8_t *at, size_t size,
                                           lcv_digest_fn digest) {
    static const uint8_t magic[8] = {0x89, 'L', 'C', 'V', '\r', '\n', 0x1a, '\n'};
    lcv_i_type type;
    memset(file, 0, sizeof *file);
    file->bad_record = LCV_NONE;
    if (size && memcmp(at, magic, size < sizeof magic ? size : sizeof magic)) return LCV_BAD_MAGIC;
    if (size < LCV_HEADER_BYTES) return LCV_TRUNCATED;
    if (lcv_i_u32(at + 8) == 0) return LCV_BAD_VERSION;
    if (lcv_i_u32(at + 8) > LCV_VERSION) return LCV_UPGRADE_VERSION;
    if (lcv_i_u32(at + 12) != 0) return LCV_UPGRADE_FLAG;
    if (digest && !lcv_i_matches(digest, at, LCV_I_SIGNED_BYTES, at, 0, at + LCV_I_SIGNED_BYTES))
        return LCV_BAD_HEADER_CHECKSUM;

    if (!lcv_i_read_label(at + 16, file->dtype, sizeof file->dtype) ||
        !lcv_i_read_label(at + 40, file->layout, sizeof file->layout) ||
        !lcv_i_read_label(at + 56, file->kind, sizeof file->kind))
        return LCV_BAD_LABEL;
    if (strcmp(file->dtype, "none") != 0 && !lcv_i_find_type(file->dtype, &type))
        return LCV_UPGRADE_DTYPE;
    if (!lcv_i_find_layout(file->layout)) return LCV_UPGRADE_LAYOUT;
    if (!lcv_i_is_among(file->kind, strlen(file->kind), "model variant state "))
        return LCV_UPGRADE_KIND;

    uint64_t index_size = lcv_i_u64(at + 80), names_size = lcv_i_u64(at + 104);
    uint64_t records = (uint64_t)lcv_i_u32(at + 88) + lcv_i_u32(at + 92) + 1;
    uint64_t forms = lcv_i_u32(at + 96), pieces = lcv_i_u32(at + 100);
    uint64_t tables =
        records * LCV_I_RECORD_BYTES + forms * LCV_I_FORM_BYTES + pieces * LCV_DIGEST_BYTES;
    file->file_size = lcv_i_u64(at + 64);
    if (records > LCV_I_MAX_RECORDS || index_size > LCV_I_MAX_INDEX_BYTES) return LCV_OVER_LIMIT;
    if (lcv_i_u64(at + 72) != LCV_HEADER_BYTES || forms > records || names_size > index_size ||
        tables + names_size != index_size || LCV_HEADER_BYTES + index_size > file->file_size)
        return LCV_BAD_INDEX;

    file->index_end = (size_t)(LCV_HEADER_BYTES + index_size);
    file->tensor_count = lcv_i_u32(at + 88);
    file->asset_count = lcv_i_u32(at + 92);
    file->record_count = (uint32_t)records;
    file->form_count = (uint32_t)forms;
    file->piece_count = (uint32_t)pieces;
    file->names_size = (size_t)names_size;
    memcpy(file->content_id, at + 112, LCV_DIGEST_BYTES);
    memcpy(file->parent_id, at + 128, LCV_DIGEST_BYTES);
    return LCV_OK;
}

/* A file that failed to open has no records, so that every look-up in it fails too. */
static inline lcv_status lcv_i_finish(lcv_file *file, lcv_status status) {
    if (status != LCV_OK) file->tensor_count = file->asset_count = file->record_count = 0;
    return status;
}

/* Checks a tensor's pieces, and the padding after each of its slabs. */
static inline lcv_status lcv_i_verify_tensor(const lcv_file *file, const lcv_tensor *tensor,
                                             lcv_digest_fn digest) {
    const uint8_t *stored = file->digests + (size_t)tensor->first_piece * LCV_DIGEST_BYTES;
    size_t units = (size_t)tensor->units, step = (size_t)lcv_i_piece_units(tensor);
    size_t unit_bytes = (size_t)tensor->unit_bytes, side_bytes = (size_t)tensor->side_bytes;
    for (uint64_t slab = 0; slab < tensor->slabs; slab++) {
        const uint8_t *data = tensor->data + (size_t)(slab * tensor->stride);
        const uint8_t *side = data + units * unit_bytes;
        for (size_t unit = 0, count; unit < units; unit += count, stored += LCV_DIGEST_BYTES) {
            count = units - unit < step ? units - unit : step;
            if (!lcv_i_matches(digest, data + unit * unit_bytes, count * unit_bytes,
                               side + unit * side_bytes, count * side_bytes, stored))
                return LCV_BAD_DATA_CHECKSUM;
        }
        if (!lcv_i_is_zero(data, units * (unit_bytes + side_bytes), tensor->stride))
            return LCV_BAD_PADDING;
    }
    return LCV_OK;
}

static inline uint64_t lcv_i_tiled(uint64_t rows, uint64_t run, uint64_t width, uint64_t row,
                                   uint64_t byte) {
    if (rows == 1) return row * width + byte;
    return row / rows * rows * width + byte / run * rows * run + row % rows * run + byte % run;
}

/* ---- Opening. With a NULL `digest`, checksums are skipped and all else is still checked. ---- */

/* Opens a whole file in memory, such as a mapping. The buffer may be longer than the file. */
static inline lcv_status lcv_open(lcv_file *file, const void *buffer, size_t size,
                                  lcv_digest_fn digest) {
    lcv_status status = lcv_i_read_header(file, (const uint8_t *)buffer, size, digest);
    if (status == LCV_OK && size < file->file_size) status = LCV_TRUNCATED;
    if (status == LCV_OK) status = lcv_i_read_index(file, (const uint8_t *)buffer, digest);
    if (status == LCV_OK) file->whole = (const uint8_t *)buffer;
    return lcv_i_finish(file, status);
}

/* From a file's first LCV_HEADER_BYTES, gives the number of bytes that lcv_open_index needs. */
static inline lcv_status lcv_index_end(const void *header, size_t size, lcv_digest_fn digest,
                                       size_t *index_end) {
    lcv_file file;
    lcv_status status = lcv_i_read_header(&file, (const uint8_t *)header, size, digest);
    *index_end = file.index_end;
    return status;
}

/* Opens a file from its first `size` bytes and its length on disk. Tensors then have an offset
 * to read from, and no data pointer. */
static inline lcv_status lcv_open_index(lcv_file *file, const void *front, size_t size,
                                        uint64_t size_on_disk, lcv_digest_fn digest) {
    lcv_status status = lcv_i_read_header(file, (const uint8_t *)front, size, digest);
    if (status == LCV_OK && (size < file->index_end || size_on_disk < file->file_size))
        status = LCV_TRUNCATED;
    if (status == LCV_OK && size_on_disk > file->file_size) status = LCV_TRAILING_BYTES;
    if (status == LCV_OK) status = lcv_i_read_index(file, (const uint8_t *)front, digest);
    return lcv_i_finish(file, status);
}

/* Reads every byte after the index, and checks the digests and the padding. */
static inline lcv_status lcv_verify(lcv_file *file, lcv_digest_fn digest) {
    if (!file->whole || !digest) return LCV_CANNOT_VERIFY;
    uint64_t end = file->index_end;
    lcv_tensor tensor;
    for (uint32_t number = 0; lcv_i_get(file, number, &tensor); number++) {
        if (tensor.owner != number) continue;
        file->bad_record = number;
        if (!lcv_i_is_zero(file->whole, end, tensor.offset)) return LCV_BAD_PADDING;
        lcv_status status = lcv_i_verify_tensor(file, &tensor, digest);
        if (status != LCV_OK) return status;
        end = tensor.offset + tensor.size;
    }
    file->bad_record = LCV_NONE;
    return lcv_i_is_zero(file->whole, end, file->file_size) ? LCV_OK : LCV_BAD_PADDING;
}

/* ---- Look-ups. Each gives false if there is no such record. A search is a linear scan. ---- */

static inline bool lcv_tensor_at(const lcv_file *file, uint32_t number, lcv_tensor *tensor) {
    return number < file->tensor_count && lcv_i_get(file, number, tensor);
}

static inline bool lcv_find_tensor(const lcv_file *file, const char *name, lcv_tensor *tensor) {
    return lcv_i_find(file, 0, file->tensor_count, name, tensor);
}

static inline bool lcv_asset_at(const lcv_file *file, uint32_t number, lcv_tensor *asset) {
    return number < file->asset_count && lcv_i_get(file, file->tensor_count + number, asset);
}

static inline bool lcv_find_asset(const lcv_file *file, const char *name, lcv_tensor *asset) {
    return lcv_i_find(file, file->tensor_count, file->asset_count, name, asset);
}

/* The metadata is `size` bytes of JSON without a NUL after them, or is empty. */
static inline bool lcv_metadata(const lcv_file *file, lcv_tensor *metadata) {
    return lcv_i_get(file, file->tensor_count + file->asset_count, metadata);
}

/* ---- Places within a tensor, counted from its `data` or `offset`. No bounds are checked. ---- */

/* Where byte `byte` of a unit lies in the data plane, whatever the layout. */
static inline uint64_t lcv_data_offset(const lcv_tensor *tensor, uint64_t slab, uint64_t unit,
                                       uint64_t byte) {
    return slab * tensor->stride +
           lcv_i_tiled(tensor->tile_rows, tensor->tile_run, tensor->unit_bytes, unit, byte);
}

/* Where byte `byte` of a row's scales, or of its sum, lies in the side plane. */
static inline uint64_t lcv_side_offset(const lcv_tensor *tensor, uint64_t slab, uint64_t unit,
                                       uint64_t byte) {
    uint64_t rows = tensor->scheme == LCV_I_SCALED ? tensor->tile_rows : 1;
    return slab * tensor->stride + tensor->units * tensor->unit_bytes +
           lcv_i_tiled(rows, LCV_I_SCALE_BYTES, tensor->side_bytes, unit, byte);
}

/* ---- Statuses ---- */

static inline bool lcv_needs_upgrade(lcv_status status) { return status >= LCV_UPGRADE_VERSION; }

static inline const char *lcv_status_text(lcv_status status) {
    switch (status) {
    case LCV_OK: return "ok";
    case LCV_BAD_MAGIC: return "not a llama-convert file";
    case LCV_TRUNCATED: return "the file is cut short";
    case LCV_TRAILING_BYTES: return "the file is longer than its header says";
    case LCV_BAD_VERSION: return "the format version is 0";
    case LCV_BAD_LABEL: return "a type, layout or kind is not a label";
    case LCV_OVER_LIMIT: return "a count, size or rank is over the format's limit";
    case LCV_BAD_INDEX: return "the index does not have the place and size that it must";
    case LCV_BAD_SHAPE: return "a shape does not suit its rank or type";
    case LCV_BAD_FORM_FLAGS: return "a form cannot be transposed or stacked";
    case LCV_BAD_TILING: return "a tiling is not that of the layout";
    case LCV_BAD_NAME: return "a name is misplaced or is not UTF-8";
    case LCV_BAD_FORM: return "a record has no form, or one that does not suit it";
    case LCV_BAD_SIZE: return "a size is not that of its form";
    case LCV_BAD_ALIGNMENT: return "an offset is not aligned";
    case LCV_BAD_OFFSET: return "a record overlaps what precedes it, or ends outside the file";
    case LCV_BAD_PIECES: return "the checksums are miscounted";
    case LCV_BAD_TIE: return "a tied tensor does not match its owner";
    case LCV_BAD_EXPERT: return "the expert fields contradict each other";
    case LCV_BAD_MULTIPLIER: return "a multiplier does not suit its type";
    case LCV_BAD_HEADER_CHECKSUM: return "the header does not match its checksum";
    case LCV_BAD_INDEX_CHECKSUM: return "the index does not match its checksum";
    case LCV_BAD_DATA_CHECKSUM: return "the data does not match its checksum";
    case LCV_BAD_PADDING: return "the padding is not zero";
    case LCV_CANNOT_VERIFY: return "verifying needs the whole file and a digest function";
    case LCV_UPGRADE_VERSION: return "newer format version: upgrade llama-convert";
    case LCV_UPGRADE_FLAG: return "unknown required feature: upgrade llama-convert";
    case LCV_UPGRADE_DTYPE: return "unknown type: upgrade llama-convert";
    case LCV_UPGRADE_LAYOUT: return "unknown layout: upgrade llama-convert";
    case LCV_UPGRADE_KIND: return "unknown kind of file: upgrade llama-convert";
    case LCV_UPGRADE_FORM_FLAG: return "unknown form flag: upgrade llama-convert";
    }
    return "unknown status";
}

#endif
