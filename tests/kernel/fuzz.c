// The libFuzzer target. An input is a JPEG, whose last bytes also choose the crop to make of it.
// Its bytes are also read as an array of pixels, and as CSV.
//
// Besides what the sanitizers find, it aborts if two ways to one crop give different pixels. With
// -DREPLAY it is a program that prints a hash of the pixels for each file that it is given.

#include <stdio.h>

#include "adjust.h"
#include "jobs.h"
#include "numbers.h"

enum { CHOOSING_BYTES = 16, LONGEST_OUT = 96 };

typedef struct {
    const u8 *bytes;
    u64 state;
} Choices;

static u64 pixels_hash;

// Each number depends most on one byte, so that the fuzzer can change one choice at a time.
static int choose(Choices *choices, int count) {
    u64 mixed = (choices->bytes[choices->state % CHOOSING_BYTES] + 256 * choices->state) *
                0x9E3779B97F4A7C15u;
    choices->state++;
    return (mixed >> 33) % count;
}

static Extent choose_extent(Choices *choices, int whole) {
    double start = whole * choose(choices, 1000) / 1500.0 - 0.01;
    return (Extent){start, (whole - start) * (1 + choose(choices, 1100)) / 1000};
}

// All of a job but its source, whose pixels have this size.
static void choose_finish(Job *job, Choices *choices, int width, int height) {
    int turn = choose(choices, 16) - 8;
    if (turn > 0)
        job->turn = (Turn){turn & 1, turn & 2, turn & 4};
    int across = job->turn.transposes ? height : width;
    int down = job->turn.transposes ? width : height;
    job->finish.interpolation = choose(choices, LANCZOS + 1);
    job->finish.across = choose_extent(choices, across);
    job->finish.down = choose_extent(choices, down);
    job->finish.flips = choose(choices, 2);
    job->out.width = job->finish.interpolation ? 1 + choose(choices, LONGEST_OUT) : across;
    job->out.height = job->finish.interpolation ? 1 + choose(choices, LONGEST_OUT) : down;
    job->out.bands = choose(choices, 4) ? 3 : 1;
    job->out.band_step = 1;
    job->out.column_step = job->out.bands;
    job->out.row_step = job->out.width * job->out.bands;
}

// Run a copy of the job, and hash its pixels. 0 means that it was refused. A fresh workspace has no
// spare room to hide an overrun, and a used one has the leftovers of other images.
static u64 run(Job job, const Loops *loops, bool fresh, Job *result) {
    static Workspace *used;
    used = used ? used : new_workspace();
    Workspace *workspace = fresh ? new_workspace() : used;
    size_t size = job.out.row_step * job.out.height;
    job.out.first = malloc(size);
    run_jobs(workspace, loops, &job, 1);
    u64 hash = job.is_done;
    for (size_t at = 0; job.is_done && at < size; at++)
        hash = hash * 0x100000001B3u + job.out.first[at];
    free(job.out.first);
    if (fresh)
        free_workspace(workspace);
    if (result)
        *result = job;
    else
        free(job.found_points);
    return hash;
}

static const Loops *best_loops(void) {
    return avx2_loops() ? avx2_loops() : portable_loops();
}

static void crop_as_jpeg(const u8 *file, size_t size, Choices *choices) {
    Header header;
    if (!read_header(&header, file, size))
        return;
    Job job = {
        .file = file, .file_size = size, .scale = (int[]){1, 1, 1, 2, 4, 8}[choose(choices, 6)]};
    while (job.scale > 1 && 8 * job.scale > MIN(header.width, header.height))
        job.scale /= 2;
    int width = DIVIDE_UP(header.width, job.scale);
    int height = DIVIDE_UP(header.height, job.scale);
    job.box.left = choose(choices, 2) ? choose(choices, width) : 0;
    job.box.top = choose(choices, 2) ? choose(choices, height) : 0;
    job.box.width = width - job.box.left;
    job.box.height = height - job.box.top;
    job.box.width -= choose(choices, 2) ? choose(choices, job.box.width) : 0;
    job.box.height -= choose(choices, 2) ? choose(choices, job.box.height) : 0;
    choose_finish(&job, choices, job.box.width, job.box.height);

    Job first;
    u64 hash = run(job, best_loops(), true, &first);
    pixels_hash += hash;
    if (first.found_points) {
        job.known_points = (const u8 *)first.found_points;
        job.known_size = first.found_size;
    }
    if (run(job, portable_loops(), choose(choices, 2), NULL) != hash)
        abort();

    // Damaged entry points, or those of another file, may give any pixels but must stay in bounds.
    job.known_size = spacing_of(&header).count * sizeof(EntryPoint);
    u8 *wrong = malloc(job.known_size);
    for (size_t at = 0; at < job.known_size; at++) {
        bool is_high_byte = at % sizeof(EntryPoint) == 2 || at % sizeof(EntryPoint) == 3;
        wrong[at] = first.found_points ? job.known_points[at] : is_high_byte ? 0 : file[at % size];
    }
    for (int left = choose(choices, 8); left; left--)
        wrong[choose(choices, job.known_size)] = choose(choices, 256);
    job.known_points = wrong;
    run(job, best_loops(), true, NULL);
    free(wrong);
    free(first.found_points);
}

// Adjust, blur and look up a copy of the image, and hash the result.
static u64 recolour(Image image, Choices choices, const Loops *loops) {
    size_t size = (size_t)image.width * image.height * image.bands;
    Image copy = {memcpy(malloc(size), image.first, size),
                  image.width,
                  image.height,
                  image.bands,
                  image.width * image.bands,
                  image.bands,
                  1};
    Image out = copy;
    out.first = calloc(size, 1);
    int change = choose(&choices, TURN_HUE + 1); // Compilers evaluate arguments in any order.
    u64 hash = adjust(loops, change, choose(&choices, 2560) / 10.0, copy.first, size / 3);
    u16 weights[32];
    for (int at = 0; at < 32; at++)
        weights[at] = choose(&choices, 1000);
    Bell across = {weights, choose(&choices, 33)};
    Bell down = {weights, choose(&choices, 9)};
    const Image *result = blur(loops, &copy, across, down, &out) ? &out : &copy;
    u8 tables[3 * 256];
    for (size_t at = 0; at < sizeof tables; at++)
        tables[at] = at + at / 256;
    look_up(result, tables, 1, result);
    for (size_t at = 0; at < size; at++)
        hash = hash * 0x100000001B3u + result->first[at];
    free(copy.first);
    free(out.first);
    return hash;
}

static void crop_as_array(const u8 *file, size_t size, Choices *choices) {
    int bands = choose(choices, 3) ? 3 : 1;
    int width = 1 + choose(choices, MIN(size / bands, 400));
    int height = MIN(size / bands / width, 40);
    size_t bytes = (size_t)width * height * bands;
    u8 *pixels = memcpy(malloc(bytes), file, bytes);
    Job job = {.array = {pixels, width, height, bands, width * bands, bands, 1}};
    if (choose(choices, 3) == 0)
        job.array = (Image){pixels, width, height, bands, width, 1, width * height};
    choose_finish(&job, choices, width, height);
    u64 hash = run(job, best_loops(), true, NULL);
    pixels_hash += hash;
    if (run(job, portable_loops(), true, NULL) != hash)
        abort();
    hash = recolour(job.array, *choices, best_loops());
    pixels_hash += hash;
    if (recolour(job.array, *choices, portable_loops()) != hash)
        abort();
    free(pixels);
}

// Each byte stands for a character that numbers and rows are made of. Rows are parsed one by one,
// since most are refused.
static void parse_as_rows(const u8 *file, size_t size, Choices *choices) {
    static const char ALPHABET[] =
        "0123456789012345678901234567890123456789......,,,,,--e+\"\"NA\n\n\n\r";
    Field fields[3];
    size_t width = 1 + choose(choices, 3);
    for (size_t at = 0; at < width; at++)
        fields[at] = (Field){choose(choices, FLOAT + 1), at};
    RowLayout layout = {
        ',', '.', choose(choices, 2) ? '"' : -1, fields, width, (const u8 *)"\nNA\n", 4};
    size_t first = 0;
    for (size_t at = 0; at < size; at++) {
        if (ALPHABET[file[at] % (sizeof ALPHABET - 1)] != '\n')
            continue;
        u8 *text = malloc(at + 1 - first);
        for (size_t from = first; from <= at; from++)
            text[from - first] = ALPHABET[file[from] % (sizeof ALPHABET - 1)];
        Numbers out = {calloc(width, sizeof(u64)), 1, width, false};
        if (parse_numbers(text, at + 1 - first, &layout, &out))
            for (size_t cell = 0; cell < width; cell++)
                pixels_hash = pixels_hash * 0x100000001B3u + out.cells[cell];
        free(text);
        free(out.cells);
        first = at + 1;
    }
}

int LLVMFuzzerTestOneInput(const u8 *file, size_t size) {
    if (size >= CHOOSING_BYTES) {
        Choices choices = {file + size - CHOOSING_BYTES, 0};
        crop_as_jpeg(file, size, &choices);
        if (choose(&choices, 4) == 0)
            crop_as_array(file, size, &choices);
        if (choose(&choices, 4) == 0)
            parse_as_rows(file, size, &choices);
    }
    return 0;
}

#ifdef REPLAY
int main(int count, char **paths) {
    for (int at = 1; at < count; at++) {
        FILE *stream = fopen(paths[at], "rb");
        fseek(stream, 0, SEEK_END);
        size_t size = ftell(stream);
        rewind(stream);
        u8 *file = malloc(size);
        if (fread(file, 1, size, stream) != size)
            return 1;
        fclose(stream);
        pixels_hash = 0;
        LLVMFuzzerTestOneInput(file, size);
        printf("%llx %s\n", (unsigned long long)pixels_hash, paths[at]);
        free(file);
    }
    return 0;
}
#endif
