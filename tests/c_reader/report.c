/* Says what c/llama_convert.h makes of each file on standard input, as a line of JSON.
 *
 * A file comes as its size, a line of decimal, and then its bytes. For a digest this program
 * writes "digest SIZE", a newline and the bytes, and reads the answer, so it needs no XXH3. */
#define _CRT_SECURE_NO_WARNINGS
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "llama_convert.h"

static void ask_for_digest(const void *first, size_t first_size, const void *second,
                           size_t second_size, uint8_t digest[LCV_DIGEST_BYTES]) {
    printf("digest %" PRIu64 "\n", (uint64_t)(first_size + second_size));
    fwrite(first, 1, first_size, stdout);
    fwrite(second, 1, second_size, stdout);
    fflush(stdout);
    if (fread(digest, 1, LCV_DIGEST_BYTES, stdin) != LCV_DIGEST_BYTES) abort();
}

/* An odd address, and not a byte to spare, so that the sanitizers see any slip. */
static uint8_t *allocate(size_t size) {
    uint8_t *block = (uint8_t *)malloc(size + 1);
    if (!block) abort();
    return block + 1;
}

static void print_hex(const void *bytes, size_t size) {
    putchar('"');
    for (size_t i = 0; i < size; i++) printf("%02x", ((const uint8_t *)bytes)[i]);
    putchar('"');
}

/* Weighs each byte of the planes by its row-major position, modulo 2^64. */
static uint64_t fingerprint(const lcv_tensor *t) {
    uint64_t sum = 0, position = 0;
    for (uint64_t slab = 0; slab < t->slabs; slab++)
        for (uint64_t unit = 0; unit < t->units; unit++) {
            for (uint64_t byte = 0; byte < t->unit_bytes; byte++)
                sum += ++position * t->data[lcv_data_offset(t, slab, unit, byte)];
            for (uint64_t byte = 0; byte < t->side_bytes; byte++)
                sum += ++position * t->data[lcv_side_offset(t, slab, unit, byte)];
        }
    return sum;
}

static void print_record(const lcv_tensor *t, const lcv_tensor *found_by_name) {
    const uint64_t numbers[] = {
        (uint64_t)t->family, t->transposed, t->stacked, t->tile_rows,    t->tile_run,
        t->offset,           t->size,       t->slabs,   t->stride,       t->units,
        t->unit_bytes,       t->side_bytes, t->owner,   t->expert_layer, t->expert_number,
    };
    printf("{\"name\": ");
    print_hex(t->name, strlen(t->name));
    printf(", \"dtype\": \"%s\", \"shape\": [", t->dtype);
    for (uint32_t axis = 0; axis < t->rank; axis++)
        printf("%s%" PRIu64, axis ? ", " : "", t->shape[axis]);
    printf("], \"numbers\": [");
    for (size_t i = 0; i < sizeof numbers / sizeof numbers[0]; i++)
        printf("%s%" PRIu64, i ? ", " : "", numbers[i]);
    printf("], \"multipliers\": [%.17g, %.17g], \"fingerprint\": %" PRIu64 ", \"found\": %d}",
           t->multiplier, t->activation_multiplier, fingerprint(t), found_by_name->name == t->name);
}

static void print_contents(const lcv_file *file) {
    lcv_tensor record, found;
    printf(", \"labels\": [\"%s\", \"%s\", \"%s\"], \"ids\": [", file->dtype, file->layout,
           file->kind);
    print_hex(file->content_id, LCV_DIGEST_BYTES);
    printf(", ");
    print_hex(file->parent_id, LCV_DIGEST_BYTES);
    printf("], \"counts\": [%" PRIu32 ", %" PRIu32 "], \"records\": [", file->tensor_count,
           file->asset_count);
    for (uint32_t i = 0; lcv_tensor_at(file, i, &record); i++, printf(", ")) {
        if (!lcv_find_tensor(file, record.name, &found)) abort();
        print_record(&record, &found);
    }
    for (uint32_t i = 0; lcv_asset_at(file, i, &record); i++, printf(", ")) {
        if (!lcv_find_asset(file, record.name, &found)) abort();
        print_record(&record, &found);
    }
    if (!lcv_metadata(file, &record)) abort();
    print_record(&record, &record);
    putchar(']');
}

/* As a program would that reads only the front of a file. */
static lcv_status open_from_disk(const uint8_t *bytes, size_t size) {
    size_t end;
    lcv_status status = lcv_index_end(bytes, size, ask_for_digest, &end);
    if (status != LCV_OK) return status;
    if (end > size) end = size;
    uint8_t *front = (uint8_t *)memcpy(allocate(end), bytes, end);
    lcv_file file;
    lcv_tensor metadata;
    status = lcv_open_index(&file, front, end, size, ask_for_digest);
    if (lcv_metadata(&file, &metadata) != (status == LCV_OK)) abort();
    if (status == LCV_OK && metadata.data) abort();
    if (lcv_verify(&file, ask_for_digest) != LCV_CANNOT_VERIFY) abort();
    free(front - 1);
    return status;
}

static void report(const uint8_t *bytes, size_t size) {
    lcv_file file;
    lcv_status on_disk = open_from_disk(bytes, size);
    lcv_status without_digests = lcv_open(&file, bytes, size, NULL);
    lcv_status verified = lcv_verify(&file, ask_for_digest);
    printf("{\"on_disk\": %d, \"without_digests\": %d, \"verified\": %d, \"upgrade\": %d, "
           "\"text\": \"%s\", \"bad_record\": %" PRIu32,
           (int)on_disk, (int)without_digests, (int)verified, lcv_needs_upgrade(on_disk),
           lcv_status_text(on_disk == LCV_OK ? verified : on_disk), file.bad_record);
    if (without_digests == LCV_OK) print_contents(&file);
    printf("}\n");
    fflush(stdout);
}

int main(void) {
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    for (char line[32]; fgets(line, sizeof line, stdin);) {
        size_t size = strtoul(line, NULL, 10);
        uint8_t *bytes = allocate(size);
        if (fread(bytes, 1, size, stdin) != size) abort();
        report(bytes, size);
        free(bytes - 1);
    }
    return 0;
}
