/* core/borrowing.py, for plain NumPy arrays. */

static int are_plain(Object arrays) {
    if (!is_list(arrays)) return 0;
    EACH(i, arrays)
        if (!PyArray_CheckExact(ITEM(arrays, i))) return 0;
    return 1;
}

FAST_PATH(lockable, "_lockable") {
    OWNED owners = are_plain(args[0]) ? PyList_New(0) : NULL;
    OWNED views = owners ? PyList_New(0) : NULL;
    if (!views) return NULL;
    EACH(i, args[0]) {
        Array x = (Array)ITEM(args[0], i), owner = (Array)PyArray_BASE(x);
        if (!PyArray_ISWRITEABLE(x)) continue;
        if (!owner) {
            if (!append(owners, (Object)x)) return NULL;
        } else if (PyArray_Check(owner) &&
                   PyArray_CHKFLAGS(owner, NPY_ARRAY_OWNDATA | NPY_ARRAY_WRITEABLE)) {
            if (!append(views, (Object)x)) return NULL;
            if (PyArray_NBYTES(owner) == PyArray_NBYTES(x) && !append(owners, (Object)owner))
                return NULL;
        }
    }
    return PySequence_Concat(owners, views);
}

FAST_PATH(set_writeable, "_set_writeable") {
    if (!are_plain(args[0])) return NULL;
    EACH(i, args[0]) {
        Array x = (Array)ITEM(args[0], i), owner = (Array)PyArray_BASE(x);
        if (args[1] != Py_True) PyArray_CLEARFLAGS(x, NPY_ARRAY_WRITEABLE);
        else if (!owner || PyArray_ISWRITEABLE(owner)) PyArray_ENABLEFLAGS(x, NPY_ARRAY_WRITEABLE);
    }
    Py_RETURN_NONE;
}

static Object sample(Array x, Py_ssize_t samples) {
    const Py_ssize_t step = PyArray_SIZE(x) / samples | 1, size = PyArray_ITEMSIZE(x);
    const Py_ssize_t count = (PyArray_SIZE(x) + step - 1) / step;
    Object bytes = PyBytes_FromStringAndSize(NULL, count * size);
    for (Py_ssize_t i = 0; bytes && i < count; i++)
        memcpy(PyBytes_AS_STRING(bytes) + i * size, PyArray_BYTES(x) + i * step * size, size);
    return bytes;
}

static Object mark_of(Object globals, Array x) {
    if (PyArray_NBYTES(x) <= PyLong_AsSsize_t(GLOBAL(_SMALL)))
        return PyArray_ToString(x, NPY_CORDER);
    return PyArray_IS_C_CONTIGUOUS(x) ? sample(x, PyLong_AsSsize_t(GLOBAL(_SAMPLES))) : NULL;
}

FAST_PATH(marks, "_marks") {
    OWNED found = are_plain(args[0]) && args[1] == GLOBAL(_SMALL) ? PyList_New(0) : NULL;
    if (!found) return NULL;
    EACH(i, args[0]) {
        OWNED mark = mark_of(globals, (Array)ITEM(args[0], i));
        if (!append(found, mark)) return NULL;
    }
    return Py_NewRef(found);
}
