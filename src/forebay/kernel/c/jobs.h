// The kernel's one operation: make a crop of a JPEG or of an array. It knows nothing of Python.
#pragma once

#include "crop.h"
#include "pixels.h"

typedef struct {
    // The source is a JPEG if there is a `file`. Otherwise it is all of `array`.
    const u8 *file;
    size_t file_size;
    const u8 *known_points; // The file's entry points. If their size is wrong, they are found anew.
    size_t known_size;
    int scale;
    Box box;
    Image array;

    Turn turn;
    Finish finish;
    Image out;

    // The results.
    bool is_done;
    EntryPoint *found_points; // NULL unless this job found them. The caller frees them.
    size_t found_size;
} Job;

// The memory for one thread's jobs.
typedef struct {
    Jpeg jpeg;
    Resizer resizer;
    Buffer block_starts;
    Buffer upright;
} Workspace;

Workspace *new_workspace(void);

void free_workspace(Workspace *workspace);

// Jobs that follow each other with one `file` share the work of opening it.
void run_jobs(Workspace *workspace, const Loops *loops, Job *jobs, size_t count);
