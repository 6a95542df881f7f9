// The Python module. _native.pyi describes its functions.

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "adjust.h"
#include "copying.h"
#include "jobs.h"
#include "numbers.h"

enum { DENSE_OUT = PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE };

// The buffers that keep one job's arrays alive while the GIL is released.
typedef struct {
    Py_buffer source;
    Py_buffer out;
} Views;

// The workspace of the last call, for the next one. The GIL guards it.
static Workspace *spare_workspace;

static bool view_image(PyObject *array, int flags, int itemsize, Py_buffer *view, Image *image) {
    if (PyObject_GetBuffer(array, view, flags))
        return false;
    if (view->ndim != 3 || view->itemsize != itemsize) {
        PyErr_SetString(PyExc_TypeError,
                        "an image has another type, or is not (height, width, bands)");
        return false;
    }
    *image = (Image){
        .first = view->buf,
        .height = MIN(view->shape[0], INT_MAX),
        .width = MIN(view->shape[1], INT_MAX),
        .bands = MIN(view->shape[2], INT_MAX),
        .row_step = view->strides[0],
        .column_step = view->strides[1],
        .band_step = view->strides[2],
    };
    return true;
}

static bool parse_job(PyObject *fields, Job *job, Views *views) {
    PyObject *source;
    PyObject *points;
    PyObject *out;
    int interpolation;
    Finish *finish = &job->finish;
    if (!PyArg_ParseTuple(fields, "OSi(iiii)(ppp)(dddd)ipO", &source, &points, &job->scale,
                          &job->box.left, &job->box.top, &job->box.width, &job->box.height,
                          &job->turn.transposes, &job->turn.mirrors, &job->turn.inverts,
                          &finish->across.start, &finish->down.start, &finish->across.length,
                          &finish->down.length, &interpolation, &finish->flips, &out))
        return false;
    finish->interpolation = interpolation;
    job->known_points = (const u8 *)PyBytes_AsString(points);
    job->known_size = PyBytes_Size(points);
    if (PyBytes_Check(source)) {
        job->file = (const u8 *)PyBytes_AsString(source);
        job->file_size = PyBytes_Size(source);
    } else if (!view_image(source, PyBUF_STRIDES, 1, &views->source, &job->array)) {
        return false;
    }
    return view_image(out, DENSE_OUT, 1, &views->out, &job->out);
}

static const Loops *loops_for(bool portable) {
    return !portable && avx2_loops() ? avx2_loops() : portable_loops();
}

static bool run_without_gil(Job *jobs, Py_ssize_t count, bool portable) {
    Workspace *workspace = spare_workspace ? spare_workspace : new_workspace();
    spare_workspace = NULL;
    if (!workspace)
        return PyErr_NoMemory();
    PyThreadState *thread = PyEval_SaveThread();
    run_jobs(workspace, loops_for(portable), jobs, count);
    PyEval_RestoreThread(thread);
    if (spare_workspace) // Another thread has run meanwhile.
        free_workspace(spare_workspace);
    spare_workspace = workspace;
    return true;
}

static PyObject *results_of(const Job *jobs, Py_ssize_t count) {
    PyObject *results = PyList_New(count);
    for (Py_ssize_t at = 0; results && at < count; at++) {
        const Job *job = &jobs[at];
        PyObject *result = job->is_done ? PyBytes_FromStringAndSize((const char *)job->found_points,
                                                                    job->found_size)
                                        : Py_NewRef(Py_None);
        if (result)
            PyList_SetItem(results, at, result);
        else
            Py_CLEAR(results);
    }
    return results;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *given;
    int portable;
    if (!PyArg_ParseTuple(arguments, "O!p", &PyTuple_Type, &given, &portable))
        return NULL;
    Py_ssize_t count = PyTuple_Size(given);
    Job *jobs = PyMem_Calloc(count, sizeof(Job) + sizeof(Views));
    if (!jobs)
        return PyErr_NoMemory();
    Views *views = (Views *)(jobs + count);
    Py_ssize_t parsed = 0;
    while (parsed < count &&
           parse_job(PyTuple_GetItem(given, parsed), &jobs[parsed], &views[parsed]))
        parsed++;
    bool has_run = parsed == count && run_without_gil(jobs, count, portable);
    PyObject *results = has_run ? results_of(jobs, count) : NULL;
    for (Py_ssize_t at = 0; at < count; at++) {
        free(jobs[at].found_points);
        PyBuffer_Release(&views[at].source);
        PyBuffer_Release(&views[at].out);
    }
    PyMem_Free(jobs);
    return results;
}

static PyObject *header(PyObject *Py_UNUSED(module), PyObject *file) {
    char *bytes;
    Py_ssize_t size;
    Header found;
    if (PyBytes_AsStringAndSize(file, &bytes, &size))
        return NULL;
    if (!read_header(&found, (const u8 *)bytes, size))
        return Py_NewRef(Py_None);
    return Py_BuildValue("iiiy#", found.width, found.height, found.bands,
                         found.exif ? (const char *)found.exif : "", (Py_ssize_t)found.exif_size);
}

// Release the views. The result is NULL if an error has been set, and otherwise this number.
static PyObject *finish(Views *views, u64 result) {
    PyBuffer_Release(&views->source);
    PyBuffer_Release(&views->out);
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(result);
}

static bool require(bool holds) {
    if (!holds)
        PyErr_SetString(PyExc_ValueError, "an argument has the wrong size");
    return holds;
}

static bool have_one_size(const Views *views) {
    return require(!memcmp(views->source.shape, views->out.shape, 3 * sizeof(Py_ssize_t)));
}

static PyObject *adjust_image(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *pixels;
    int adjustment;
    double amount;
    int portable;
    Views views = {0};
    Image image;
    u64 result = 0;
    if (PyArg_ParseTuple(arguments, "Oidp", &pixels, &adjustment, &amount, &portable) &&
        view_image(pixels, DENSE_OUT, 1, &views.out, &image) &&
        require(image.bands == 3 && amount >= 0 && amount <= 1e6)) {
        PyThreadState *thread = PyEval_SaveThread();
        result = adjust(loops_for(portable), adjustment, amount, image.first, views.out.len / 3);
        PyEval_RestoreThread(thread);
    }
    return finish(&views, result);
}

static PyObject *look_up_image(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *pixels;
    PyObject *results;
    const char *tables;
    Py_ssize_t size;
    int entry_size;
    Views views = {0};
    Image source;
    Image out;
    if (PyArg_ParseTuple(arguments, "Oy#iO", &pixels, &tables, &size, &entry_size, &results) &&
        view_image(pixels, PyBUF_STRIDES, 1, &views.source, &source) &&
        view_image(results, PyBUF_STRIDES | PyBUF_WRITABLE, entry_size, &views.out, &out) &&
        have_one_size(&views) && require(entry_size == 1 || entry_size == 2 || entry_size == 4) &&
        require(size == (Py_ssize_t)source.bands * 256 * entry_size)) {
        PyThreadState *thread = PyEval_SaveThread();
        look_up(&source, (const u8 *)tables, entry_size, &out);
        PyEval_RestoreThread(thread);
    }
    return finish(&views, 0);
}

static PyObject *blur_image(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *pixels;
    PyObject *results;
    PyObject *weights[2];
    int portable;
    Views views = {0};
    Image source;
    Image out;
    bool is_done = false;
    if (PyArg_ParseTuple(arguments, "OSSOp", &pixels, &weights[0], &weights[1], &results,
                         &portable) &&
        view_image(pixels, PyBUF_C_CONTIGUOUS, 1, &views.source, &source) &&
        view_image(results, DENSE_OUT, 1, &views.out, &out) && have_one_size(&views)) {
        Bell bells[2];
        for (int at = 0; at < 2; at++)
            bells[at] =
                (Bell){(const u16 *)PyBytes_AsString(weights[at]), PyBytes_Size(weights[at]) / 2};
        PyThreadState *thread = PyEval_SaveThread();
        is_done = blur(loops_for(portable), &source, bells[0], bells[1], &out);
        PyEval_RestoreThread(thread);
    }
    return finish(&views, is_done);
}

static PyObject *parse_rows(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const u8 *text;
    Py_ssize_t size;
    Py_ssize_t fields_size;
    Py_ssize_t missing_size;
    PyObject *cells;
    RowLayout layout;
    Py_buffer view;
    if (!PyArg_ParseTuple(arguments, "y#bbiy#y#O", &text, &size, &layout.delimiter,
                          &layout.decimal_mark, &layout.quote, &layout.fields, &fields_size,
                          &layout.missing, &missing_size, &cells) ||
        PyObject_GetBuffer(cells, &view, DENSE_OUT))
        return NULL;
    layout.width = fields_size / sizeof(Field);
    layout.missing_size = missing_size;
    PyObject *result = NULL;
    if (require(view.ndim == 2 && view.itemsize == sizeof(u64))) {
        Numbers out = {view.buf, view.shape[0], view.shape[1], false};
        PyThreadState *thread = PyEval_SaveThread();
        bool is_done = parse_numbers(text, size, &layout, &out);
        PyEval_RestoreThread(thread);
        result = is_done ? PyBool_FromLong(out.lacks_integers) : Py_NewRef(Py_None);
    }
    PyBuffer_Release(&view);
    return result;
}

static PyObject *gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer offsets;
    Views views;
    if (!PyArg_ParseTuple(arguments, "y*y*w*", &views.source, &offsets, &views.out))
        return NULL;
    size_t count = offsets.len / sizeof(int64_t);
    PyThreadState *thread = PyEval_SaveThread();
    bool is_done = !count || gather_records(views.source.buf, views.source.len, offsets.buf, count,
                                            views.out.len / count, views.out.buf);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&offsets);
    return finish(&views, is_done);
}

// A list of new `bytes` of these sizes, and where each one's content is to go.
static PyObject *unfilled_bytes(const int64_t *starts, const int64_t *stops, Py_ssize_t count,
                                Py_ssize_t source_size, u8 **places) {
    PyObject *list = PyList_New(count);
    for (Py_ssize_t at = 0; list && at < count; at++) {
        bool is_empty = stops[at] <= starts[at];
        PyObject *item = NULL;
        if (require(is_empty || (starts[at] >= 0 && stops[at] <= source_size)))
            item = PyBytes_FromStringAndSize(NULL, is_empty ? 0 : stops[at] - starts[at]);
        if (item) {
            places[at] = (u8 *)PyBytes_AsString(item);
            PyList_SetItem(list, at, item);
        } else {
            Py_CLEAR(list);
        }
    }
    return list;
}

static PyObject *copies(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer source;
    const int64_t *edges;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "y*y#", &source, &edges, &size))
        return NULL;
    Py_ssize_t count = size / (2 * sizeof(int64_t));
    u8 **places = PyMem_Malloc(count * sizeof(u8 *));
    PyObject *list =
        places ? unfilled_bytes(edges, edges + count, count, source.len, places) : PyErr_NoMemory();
    if (list) {
        PyThreadState *thread = PyEval_SaveThread();
        copy_ranges(source.buf, edges, edges + count, count, places);
        PyEval_RestoreThread(thread);
    }
    PyMem_Free(places);
    PyBuffer_Release(&source);
    return list;
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef functions[] = {
        {"run", run, METH_VARARGS, NULL},
        {"header", header, METH_O, NULL},
        {"adjust", adjust_image, METH_VARARGS, NULL},
        {"look_up", look_up_image, METH_VARARGS, NULL},
        {"blur", blur_image, METH_VARARGS, NULL},
        {"parse_numbers", parse_rows, METH_VARARGS, NULL},
        {"gather", gather, METH_VARARGS, NULL},
        {"copies", copies, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    static PyModuleDef definition = {
        .m_base = PyModuleDef_HEAD_INIT,
        .m_name = "forebay.kernel._native",
        .m_size = -1,
        .m_methods = functions,
    };
    return PyModule_Create(&definition);
}
