/* Prints the ids of each sample on a line, from the uint32 column input_ids.
 * Run it as: ./ids "$(jq .num_samples /mnt/corpus/dataset.json)" */
#include <err.h>
#include <inttypes.h>
#include <stdio.h>

int main(int argc, char **argv) {
    long count;
    if (argc != 2 || sscanf(argv[1], "%ld", &count) != 1) errx(2, "give the number of samples");
    for (long i = 0; i < count; i++) {
        char path[4096];
        snprintf(path, sizeof path, "/mnt/corpus/values/input_ids/%06ld/%010ld.bin", i / 10000, i);
        FILE *file = fopen(path, "rb");
        if (!file) err(1, "%s", path);
        for (uint32_t id; fread(&id, sizeof id, 1, file);) printf("%" PRIu32 " ", id);
        if (ferror(file)) err(1, "%s", path);
        fclose(file);
        puts("");
    }
}
