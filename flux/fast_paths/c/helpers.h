/* What all fast paths use. A path returns its result, or NULL: with no error set, that declines. */

#include <Python.h>
#include <structmember.h>
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#ifdef Py_GIL_DISABLED
#error "The fast paths rely on the GIL."
#endif

typedef PyObject *Object;
typedef PyArrayObject *Array;

/* `globals` are those of the Python function. `args` has one entry for each parameter that is not
   keyword-only, and then for each variable that it closes over, in alphabetical order. */
typedef Object Function(Object globals, Object const *args);
static struct path {
    const char *name;
    Function *function;
    struct path *next;
} *paths;

/* Begins the twin of the Python function with this qualified name, and lists it in `paths`. */
#define FAST_PATH(twin, name)                                                                      \
    static Function twin;                                                                          \
    static struct path twin##_path = {name, twin};                                                 \
    __attribute__((constructor)) static void list_##twin(void) {                                   \
        twin##_path.next = paths, paths = &twin##_path;                                            \
    }                                                                                              \
    static Object twin(Object globals, Object const *args)

/* A reference that is given up at the end of its block. */
static void release(Object *x) { Py_XDECREF(*x); }
#define OWNED __attribute__((cleanup(release))) Object

#define NAME(name)                                                                                 \
    ({                                                                                             \
        static Object s;                                                                           \
        s ? s : (s = PyUnicode_InternFromString(#name));                                           \
    })
#define GLOBAL(name) PyDict_GetItemWithError(globals, NAME(name))
#define GET(x, name) ((x) && !PyErr_Occurred() ? PyObject_GetAttr(x, NAME(name)) : NULL)
#define SET(x, name, value) ((value) && !PyObject_SetAttr(x, NAME(name), value))

/* A class or a constant of flux's, looked up again only if flux may have been imported again. */
static long imports = 1;
#define IMPORTED(module, name)                                                                     \
    ({                                                                                             \
        static Object value;                                                                       \
        static long seen;                                                                          \
        if (seen != imports) {                                                                     \
            OWNED home = PyErr_Occurred() ? NULL : PyImport_ImportModule("flux." #module);         \
            Py_XSETREF(value, GET(home, name));                                                    \
            seen = value ? imports : 0;                                                            \
        }                                                                                          \
        value;                                                                                     \
    })

/* A slot of an instance of such a class, borrowed. It saves a search at every operation. */
#define SLOT(x, module, type, name)                                                                \
    ({                                                                                             \
        static Py_ssize_t offset;                                                                  \
        if (!offset) offset = offset_of(IMPORTED(module, type), NAME(name));                       \
        offset ? *(Object *)((char *)(x) + offset) : NULL;                                         \
    })

static Py_ssize_t offset_of(Object type, Object name) {
    OWNED slot = type ? PyObject_GetAttr(type, name) : NULL;
    const int is_slot = slot && Py_IS_TYPE(slot, &PyMemberDescr_Type);
    return is_slot ? ((PyMemberDescrObject *)slot)->d_member->offset : 0;
}

/* These take the NULL of an earlier failure, and a container of the wrong type, as a failure. */
static int is_list(Object x) { return x && PyList_CheckExact(x); }
static int is_dict(Object x) { return x && PyDict_CheckExact(x); }
static int append(Object list, Object x) { return is_list(list) && x && !PyList_Append(list, x); }
static int store(Object dict, Object key, Object x) {
    return is_dict(dict) && key && x && !PyDict_SetItem(dict, key, x);
}
static Object find(Object dict, Object key) {
    return is_dict(dict) && key ? PyDict_GetItemWithError(dict, key) : NULL;
}

static Object packed(Object const *items, Py_ssize_t count) {
    Object tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++) PyTuple_SET_ITEM(tuple, i, Py_NewRef(items[i]));
    return tuple;
}

static int are_given(Object const *args, size_t count) {
    while (count--)
        if (!args[count]) return 0;
    return !PyErr_Occurred();
}
#define CALL_WITH(caller, callable, ...)                                                           \
    ({                                                                                             \
        Object call_[] = {callable, __VA_ARGS__};                                                  \
        const size_t count_ = sizeof call_ / sizeof *call_;                                        \
        are_given(call_, count_) ? caller(*call_, call_ + 1, count_ - 1, NULL) : NULL;             \
    })
#define CALL(f, ...) CALL_WITH(PyObject_Vectorcall, f, __VA_ARGS__)
#define CALL_METHOD(name, ...) CALL_WITH(PyObject_VectorcallMethod, NAME(name), __VA_ARGS__)

/* Takes the result of a call that was made for its effect. */
static int is_done(Object result) {
    Py_XDECREF(result);
    return result != NULL;
}

#define LENGTH PySequence_Fast_GET_SIZE
#define ITEM PySequence_Fast_GET_ITEM
#define EACH(i, list) for (Py_ssize_t i = 0; i < LENGTH(list); i++)
#define IS_A(x, type) PyObject_TypeCheck(x, (PyTypeObject *)(type))
#define IS_EXACTLY(x, type) ((Object)Py_TYPE(x) == (type))

/* What a weak reference leads to, borrowed, or NULL if that has died. */
static Object referent(Object reference) {
    Object x = ((PyWeakReference *)reference)->wr_object;
    return x != Py_None && Py_REFCNT(x) > 0 ? x : NULL;
}

static void forget_dead(Object references) {
    Object *items = PySequence_Fast_ITEMS(references);
    Py_ssize_t kept = 0;
    EACH(i, references)
        if (referent(items[i])) items[kept++] = items[i];
        else Py_DECREF(items[i]);
    Py_SET_SIZE(references, kept);
}

/* Most arrays die young, and their references would busy the garbage collector. So a list that is
   full grows only if most of it is alive. */
static int append_weakly(Object references, Object x) {
    OWNED reference = is_list(references) && x ? PyWeakref_NewRef(x, NULL) : NULL;
    if (reference && LENGTH(references) == ((PyListObject *)references)->allocated) {
        Py_ssize_t living = 0;
        EACH(i, references) living += referent(ITEM(references, i)) != NULL;
        if (2 * living < LENGTH(references)) forget_dead(references);
    }
    return append(references, reference);
}

/* A Box, whose slots Python lays out in alphabetical order. A test checks that. */
typedef struct {
    PyObject head;
    Object inner, links, node, trace_;
} *Box;

static void fill_box(Box box, Object inner, Object node, Object trace) {
    Py_XSETREF(box->inner, Py_NewRef(inner));
    Py_XSETREF(box->links, Py_NewRef(Py_None));
    Py_XSETREF(box->node, Py_NewRef(node));
    Py_XSETREF(box->trace_, Py_NewRef(trace));
}

static int is_box(Object x) { return IS_A(x, IMPORTED(core.box, Box)); }
static int is_on_device(Object x) { return IS_A(x, IMPORTED(tree.leaves, OnDevice)); }
static int is_traced(Object x) { return is_box(x) && !is_on_device(x); }
