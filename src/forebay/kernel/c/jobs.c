#include "jobs.h"

enum {
    LONGEST_SIDE = 1 << 24,
    // Fresh memory costs page faults, so buffers are kept between calls, but no larger ones.
    LARGEST_KEPT_BUFFER = 16 << 20,
};

Workspace *new_workspace(void) {
    Workspace *workspace = aligned_alloc(_Alignof(Workspace), sizeof *workspace);
    if (workspace) {
        memset(workspace, 0, sizeof *workspace);
        prepare_false_tables(&workspace->jpeg.huffman);
    }
    return workspace;
}

static void free_buffers(Workspace *workspace, size_t largest_kept) {
    Jpeg *jpeg = &workspace->jpeg;
    Resizer *resizer = &workspace->resizer;
    Buffer *buffers[] = {
        &jpeg->coded,         &jpeg->components[0],    &jpeg->components[1],
        &jpeg->components[2], &jpeg->chroma_rows,      &jpeg->colours,
        &resizer->filters[0], &resizer->filters[1],    &resizer->line,
        &resizer->widened,    &resizer->finished_line, &workspace->block_starts,
        &workspace->upright,
    };
    for (size_t at = 0; at < sizeof buffers / sizeof *buffers; at++)
        if (buffers[at]->size > largest_kept) {
            free(buffers[at]->memory);
            *buffers[at] = (Buffer){0};
        }
}

void free_workspace(Workspace *workspace) {
    free_buffers(workspace, 0);
    free(workspace);
}

static bool open_jpeg(Workspace *workspace, const Loops *loops, Job *job) {
    Jpeg *jpeg = &workspace->jpeg;
    jpeg->loops = loops;
    if (!read_header(&jpeg->header, job->file, job->file_size) ||
        !prepare_tables(&jpeg->huffman, &jpeg->header, loops->slots))
        return false;
    size_t size = spacing_of(&jpeg->header).count * sizeof(EntryPoint);
    if (job->known_size == size) {
        jpeg->points = (const EntryPoint *)job->known_points;
        return true;
    }
    EntryPoint *points = malloc(size);
    if (!points || !unstuff(&jpeg->huffman, &jpeg->header, &jpeg->coded, UINT32_MAX) ||
        !find_entry_points(&jpeg->huffman, &jpeg->header, loops, &workspace->block_starts,
                           points)) {
        free(points);
        return false;
    }
    jpeg->points = points;
    job->found_points = points;
    job->found_size = size;
    return true;
}

static bool is_usable(const Image *image) {
    return (image->bands == 1 || image->bands == 3) && MIN(image->width, image->height) >= 1 &&
           MAX(image->width, image->height) <= LONGEST_SIDE;
}

static bool run_job(Workspace *workspace, const Loops *loops, const Job *job) {
    Image pixels = job->array;
    if (!is_usable(&job->out) || job->finish.interpolation > LANCZOS)
        return false;
    if (!(job->file ? decode_box(&workspace->jpeg, job->scale, job->box, &pixels)
                    : is_usable(&pixels)))
        return false;
    if (!job->file || job->turn.transposes || job->turn.mirrors || job->turn.inverts) {
        Image upright = turned(pixels, job->turn);
        pixels = copy_planar(&upright, &workspace->upright, loops);
        if (!pixels.first)
            return false;
    }
    if (pixels.bands > job->out.bands)
        make_grey(&pixels);
    return write_finished(&workspace->resizer, loops, &pixels, job->finish, &job->out);
}

void run_jobs(Workspace *workspace, const Loops *loops, Job *jobs, size_t count) {
    for (size_t at = 0; at < count; at++) {
        Job *job = &jobs[at];
        const Job *before = at ? job - 1 : NULL;
        bool is_open = before && before->is_done && before->file == job->file &&
                       before->file_size == job->file_size;
        if (!job->file || is_open || open_jpeg(workspace, loops, job))
            job->is_done = run_job(workspace, loops, job);
    }
    free_buffers(workspace, LARGEST_KEPT_BUFFER);
}
