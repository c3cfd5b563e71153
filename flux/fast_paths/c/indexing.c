/* indexing/keys.py, for basic keys, and the resolved indices that views.c and write_log.c share. */

#define MOST_ENTRIES 8
#define SLICE IMPORTED(ops.shapes, Slice)

/* An Index of ops/shapes.py. Equal ones have equal bytes, up to their `count`. */
struct index {
    Py_ssize_t count;
    struct entry {
        Py_ssize_t start, stop, step;
    } entries[MOST_ENTRIES];
};

/* An entry with no step is an integer, which is never negative, or else this. */
static const struct entry NEW_AXIS = {-1, 0, 0};

static const struct entry NOTHING = {0, 0, 1};

static int add_entry(struct index *index, struct entry entry) {
    return index->count < MOST_ENTRIES && (index->entries[index->count++] = entry, 1);
}

static int is_new_axis(struct entry entry) { return !entry.step && entry.start < 0; }

static Py_ssize_t axes_of(const struct index *index) {
    Py_ssize_t axes = 0;
    for (Py_ssize_t i = 0; i < index->count; i++)
        axes += index->entries[i].step || is_new_axis(index->entries[i]);
    return axes;
}

/* Reads a Python or a NumPy integer. */
static int integer(Object x, Py_ssize_t *value) {
    if (!x || !(PyLong_CheckExact(x) || PyArray_IsScalar(x, Integer))) return 0;
    *value = PyLong_CheckExact(x) ? PyLong_AsSsize_t(x) : PyNumber_AsSsize_t(x, PyExc_IndexError);
    if (*value != -1 || !PyErr_Occurred()) return 1;
    PyErr_Clear();
    return 0;
}

static int is_bound(Object x) {
    Py_ssize_t value;
    return x == Py_None || (integer(x, &value) && value > PY_SSIZE_T_MIN);
}

static int add_slice(struct index *index, PySliceObject *slice, Py_ssize_t size) {
    struct entry span;
    if (!is_bound(slice->start) || !is_bound(slice->stop) || !is_bound(slice->step)) return 0;
    if (PySlice_Unpack((Object)slice, &span.start, &span.stop, &span.step)) return PyErr_Clear(), 0;
    const Py_ssize_t length = PySlice_AdjustIndices(size, &span.start, &span.stop, span.step);
    if (length <= 1) span = length ? (struct entry){span.start, span.start + 1, 1} : NOTHING;
    return add_entry(index, span);
}

static int add_whole(struct index *index, Object shape, Py_ssize_t axis, Py_ssize_t count) {
    for (Py_ssize_t size; count--; axis++)
        if (!integer(ITEM(shape, axis), &size) || !add_entry(index, (struct entry){0, size, 1}))
            return 0;
    return 1;
}

/* As `_parse`. Fails, with no error, on a key that is advanced or wrong. */
static int parse(Object key, Object shape, struct index *index, int *has_ellipsis) {
    if (!shape || !PyTuple_CheckExact(shape)) return 0;
    Object *entries = PyTuple_Check(key) ? PySequence_Fast_ITEMS(key) : &key;
    const Py_ssize_t count = PyTuple_Check(key) ? LENGTH(key) : 1;
    Py_ssize_t spare = LENGTH(shape), axis = 0, size, at;
    index->count = *has_ellipsis = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        *has_ellipsis += entries[i] == Py_Ellipsis;
        spare -= entries[i] != Py_Ellipsis && entries[i] != Py_None;
    }
    if (spare < 0 || *has_ellipsis > 1) return 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (entries[i] == Py_None) {
            if (!add_entry(index, NEW_AXIS)) return 0;
        } else if (entries[i] == Py_Ellipsis) {
            if (!add_whole(index, shape, axis, spare)) return 0;
            axis += spare;
        } else if (!integer(ITEM(shape, axis), &size)) {
            return 0;
        } else if (PySlice_Check(entries[i])) {
            if (!add_slice(index, (PySliceObject *)entries[i], size)) return 0;
            axis++;
        } else {
            if (!integer(entries[i], &at) || at < -size || at >= size) return 0;
            if (!add_entry(index, (struct entry){at < 0 ? at + size : at})) return 0;
            axis++;
        }
    }
    return add_whole(index, shape, axis, LENGTH(shape) - axis);
}

static int read_index(Object entries, struct index *index) {
    if (!entries || !PyTuple_CheckExact(entries)) return 0;
    index->count = 0;
    EACH(i, entries) {
        Object x = ITEM(entries, i);
        struct entry entry = NEW_AXIS;
        if (PyRange_Check(x)) {
            OWNED start = GET(x, start);
            OWNED stop = GET(x, stop);
            OWNED step = GET(x, step);
            if (!integer(start, &entry.start) || !integer(stop, &entry.stop) ||
                !integer(step, &entry.step))
                return 0;
        } else if (x != Py_None && !(integer(x, &entry.start) && entry.start >= 0)) {
            return 0;
        }
        if (!add_entry(index, entry)) return 0;
    }
    return 1;
}

static Object index_tuple(const struct index *index) {
    OWNED entries = PyTuple_New(index->count);
    for (Py_ssize_t i = 0; entries && i < index->count; i++) {
        const struct entry at = index->entries[i];
        Object made = at.step ? PyObject_CallFunction((Object)&PyRange_Type, "nnn", at.start,
                                                      at.stop, at.step)
                      : is_new_axis(at) ? Py_NewRef(Py_None)
                                        : PyLong_FromSsize_t(at.start);
        if (!made) return NULL;
        PyTuple_SET_ITEM(entries, i, made);
    }
    return Py_XNewRef(entries);
}

#define REMEMBERED (1 << 13)

/* `kind(index)`, which is interned. Each hash remembers its latest, without keeping it alive. */
static Object primitive_at(Object kind, const struct index *index) {
    static struct {
        Object index, primitive;
    } memory[REMEMBERED];
    const Py_ssize_t bytes = (char *)&index->entries[index->count] - (char *)index;
    uint64_t hash = (uintptr_t)kind;
    for (const Py_ssize_t *word = &index->count; (char *)word < (char *)index + bytes; word++)
        hash = (hash ^ hash >> 32 ^ *word) * 0x9E3779B97F4A7C15;
    __auto_type slot = &memory[(hash >> 40) % REMEMBERED];
    Object known = slot->index ? referent(slot->primitive) : NULL;
    if (known && IS_EXACTLY(known, kind) && PyBytes_GET_SIZE(slot->index) == bytes &&
        !memcmp(PyBytes_AS_STRING(slot->index), index, bytes))
        return Py_NewRef(known);
    OWNED entries = index_tuple(index);
    OWNED made = entries ? CALL(kind, entries) : NULL;
    OWNED reference = made ? PyWeakref_NewRef(made, NULL) : NULL;
    OWNED copy = reference ? PyBytes_FromStringAndSize((char *)index, bytes) : NULL;
    if (!copy) return NULL;
    Py_XSETREF(slot->primitive, Py_NewRef(reference));
    Py_XSETREF(slot->index, Py_NewRef(copy));
    return Py_NewRef(made);
}

FAST_PATH(getitem, "getitem") {
    Object x = args[0];
    OWNED shape = is_box(x) ? shape_of(x) : NULL;
    struct index index;
    int has_ellipsis;
    if (!parse(args[1], shape, &index, &has_ellipsis)) return NULL;
    OWNED slice = primitive_at(SLICE, &index);
    if (!slice) return NULL;
    if (!axes_of(&index) && !has_ellipsis) {
        OWNED element = applied(slice, x);
        const int is_shared = element && is_on_device(element);
        return is_shared ? CALL_METHOD(snapshot, element) : Py_XNewRef(element);
    }
    OWNED view = CALL(GLOBAL(view_of), x, slice, Py_None);
    return view && !axes_of(&index) ? CALL(GLOBAL(writable), view) : Py_XNewRef(view);
}

/* As `storable`, for what goes into an array of floats. */
static Object storable(Object globals, Object values, Object x) {
    OWNED wanted = dtype_of(x);
    if (!wanted) return NULL;
    if (PyArray_DescrCheck(wanted) && PyDataType_ISFLOAT((PyArray_Descr *)wanted)) {
        OWNED dtype = is_box(values) ? dtype_of(values) : NULL;
        if (dtype == wanted) return Py_NewRef(values);
        if (PyFloat_CheckExact(values) || PyLong_CheckExact(values))
            return PyArray_FromAny(values, (PyArray_Descr *)Py_NewRef(wanted), 0, 0,
                                   NPY_ARRAY_FORCECAST, NULL);
    }
    return CALL(GLOBAL(storable), values, x);
}

FAST_PATH(setitem, "setitem") {
    Object x = args[0];
    OWNED shape = shape_of(x);
    struct index index;
    int has_ellipsis;
    if (!parse(args[1], shape, &index, &has_ellipsis)) return NULL;
    OWNED slice = primitive_at(SLICE, &index);
    OWNED values = slice ? storable(globals, args[2], x) : NULL;
    if (values && ndim_of(values) > axes_of(&index)) {
        OWNED ndim = PyLong_FromSsize_t(axes_of(&index));
        Py_SETREF(values, CALL(GLOBAL(_trimmed), values, ndim));
    }
    return CALL(GLOBAL(assign_slice), x, slice, values);
}
