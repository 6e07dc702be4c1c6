/* Describes one tensor of a file:  cc example.c -o example && ./example model.bin NAME */
#define _CRT_SECURE_NO_WARNINGS /* MSVC: fopen */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "llama_convert.h"

#ifdef _WIN32 /* its plain stat stops at 2 GB */
#undef stat
#define stat _stat64
#endif

static int fail(const char *subject, const char *cause) {
    fprintf(stderr, "%s: %s\n", subject, cause);
    return 1;
}

static void describe(const lcv_file *file, const lcv_tensor *tensor) {
    printf("%s (", tensor->dtype);
    for (uint32_t axis = 0; axis < tensor->rank; axis++)
        printf("%s%" PRIu64, axis ? ", " : "", tensor->shape[axis]);
    printf("), layout %s, tiling (%" PRIu32 ", %" PRIu32 "), %" PRIu64 " bytes at %" PRIu64 "\n",
           file->layout, tensor->tile_rows, tensor->tile_run, tensor->size, tensor->offset);
}

int main(int argc, char **argv) {
    if (argc != 3) return fail("usage", "example FILE TENSOR");
    struct stat on_disk;
    FILE *stream = fopen(argv[1], "rb");
    if (!stream || stat(argv[1], &on_disk) != 0) return fail(argv[1], "cannot open it");

    /* Only the header and the index are read. An engine would map the file and call lcv_open. */
    uint8_t header[LCV_HEADER_BYTES];
    size_t size = fread(header, 1, sizeof header, stream), index_end;
    lcv_status status = lcv_index_end(header, size, NULL, &index_end);
    if (status != LCV_OK) return fail(argv[1], lcv_status_text(status));
    void *front = malloc(index_end);
    if (!front) return fail(argv[1], "out of memory");
    rewind(stream);
    size = fread(front, 1, index_end, stream);
    fclose(stream);

    lcv_file file;
    lcv_tensor tensor;
    int failed = 0;
    status = lcv_open_index(&file, front, size, (uint64_t)on_disk.st_size, NULL);
    if (status != LCV_OK) failed = fail(argv[1], lcv_status_text(status));
    else if (!lcv_find_tensor(&file, argv[2], &tensor)) failed = fail(argv[2], "no such tensor");
    else describe(&file, &tensor);
    free(front);
    return failed;
}
