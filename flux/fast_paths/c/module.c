/* The callable that tries a fast path before its Python function. */

#include "helpers.h"

#include "borrowing.c"
#include "recording.c"
#include "tape.c"
#include "trees.c"

#include "indexing.c"
#include "views.c"
#include "in_place.c"
#include "sizes.c"
#include "write_log.c"
#include "surface.c"
#include "watching.c"
#include "steps.c"

typedef struct {
    PyObject_HEAD vectorcallfunc vectorcall;
    const struct path *path;
    Object python, dict;
} FastPath;

#define MOST_ARGUMENTS 16

/* Puts each keyword argument in the place of its parameter, or else among the `others`. */
static int bind_keywords(PyCodeObject *code, Object names, Object const *values, Object *args,
                         Object others) {
    OWNED parameters = code->co_kwonlyargcount ? NULL : PyCode_GetVarnames(code);
    if (!parameters) return 0;
    EACH(i, names) {
        int at = 0;
        while (at < code->co_argcount && PyUnicode_Compare(ITEM(parameters, at), ITEM(names, i)))
            at++;
        if (at == code->co_argcount) {
            if (!store(others, ITEM(names, i), values[i])) return 0;
        } else {
            if (args[at] || at < code->co_posonlyargcount) return 0;
            args[at] = values[i];
        }
    }
    return 1;
}

/* Calls the twin, unless the call is one that only Python can sort out. */
static Object try_twin(const FastPath *self, Object const *given, Py_ssize_t count, Object names) {
    const PyFunctionObject *f = (PyFunctionObject *)self->python;
    PyCodeObject *code = (PyCodeObject *)f->func_code;
    const Py_ssize_t named = code->co_argcount;
    const Py_ssize_t required = named - (f->func_defaults ? LENGTH(f->func_defaults) : 0);
    const Py_ssize_t cells = f->func_closure ? LENGTH(f->func_closure) : 0;
    const int takes_more = code->co_flags & CO_VARARGS;
    const int takes_keywords = code->co_flags & CO_VARKEYWORDS;
    if (count == named && !(names || cells || takes_more || takes_keywords))
        return self->path->function(f->func_globals, given);
    if ((count > named && !takes_more) || named + 2 + cells > MOST_ARGUMENTS) return NULL;
    Object args[MOST_ARGUMENTS], *next = args + named;
    for (Py_ssize_t i = 0; i < named; i++) args[i] = i < count ? given[i] : NULL;
    OWNED more = takes_more ? packed(given + named, count > named ? count - named : 0) : NULL;
    OWNED keywords = takes_keywords ? PyDict_New() : NULL;
    if ((takes_more && !(*next++ = more)) || (takes_keywords && !(*next++ = keywords))) return NULL;
    if (names && !bind_keywords(code, names, given + count, args, keywords)) return NULL;
    for (Py_ssize_t i = count; i < named; i++) {
        if (!args[i] && i < required) return NULL;
        if (!args[i]) args[i] = ITEM(f->func_defaults, i - required);
    }
    for (Py_ssize_t i = 0; i < cells; i++) *next++ = PyCell_GET(ITEM(f->func_closure, i));
    return self->path->function(f->func_globals, args);
}

static Object call(Object callable, Object const *given, size_t count, Object names) {
    const FastPath *self = (FastPath *)callable;
    Object result = try_twin(self, given, PyVectorcall_NARGS(count), names);
    if (result || PyErr_Occurred()) return result;
    return PyObject_Vectorcall(self->python, given, count, names);
}

static Object create(PyTypeObject *type, Object args, Object kwargs) {
    Object python;
    if (!PyArg_ParseTuple(args, "O!", &PyFunction_Type, &python)) return NULL;
    Object name = ((PyFunctionObject *)python)->func_qualname;
    const struct path *path = paths;
    while (path && PyUnicode_CompareWithASCIIString(name, path->name)) path = path->next;
    if (!path) return PyErr_Format(PyExc_LookupError, "%U has no fast path.", name);
    imports++;
    FastPath *self = (FastPath *)type->tp_alloc(type, 0);
    if (self) self->vectorcall = call, self->path = path, self->python = Py_NewRef(python);
    return (Object)self;
}

static Object bind(Object self, Object instance, Object type) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

/* Each lives as long as its module, so none is collected. */
static PyTypeObject FastPathType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "flux.fast_paths.FastPath",
    .tp_basicsize = sizeof(FastPath),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_new = create,
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = bind,
    .tp_vectorcall_offset = offsetof(FastPath, vectorcall),
    .tp_dictoffset = offsetof(FastPath, dict),
    .tp_getset = (PyGetSetDef[]){{"__dict__", PyObject_GenericGetDict}, {NULL}},
};

PyMODINIT_FUNC PyInit__built(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_built", .m_size = -1};
    if (PyArray_ImportNumPyAPI() < 0) return NULL;
    OWNED module = PyModule_Create(&definition);
    if (!module || PyModule_AddType(module, &FastPathType)) return NULL;
    return PyModule_AddIntConstant(module, "CHECKSUM", CHECKSUM) ? NULL : Py_NewRef(module);
}
