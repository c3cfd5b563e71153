/* What a step does for each array of a model, in optim/states.py and backends/cpu/frames.py. */

static int has_layout(Array x, Object layout) {
    Py_ssize_t length;
    if (!PyTuple_CheckExact(layout) || LENGTH(layout) != 3) return 0;
    Object shape = ITEM(layout, 0), dtype = ITEM(layout, 1), device = ITEM(layout, 2);
    if (!PyTuple_CheckExact(shape) || LENGTH(shape) != PyArray_NDIM(x)) return 0;
    EACH(i, shape)
        if (!integer(ITEM(shape, i), &length) || length != PyArray_DIM(x, i)) return 0;
    return dtype == (Object)PyArray_DESCR(x) && PyUnicode_Check(device) &&
           !PyUnicode_Compare(device, NAME(cpu));
}

FAST_PATH(check_fits, "OptimiserState.check_fits") {
    OWNED arrays = GET(args[1], arrays);
    OWNED layout = GET(args[0], _layout);
    if (!is_list(arrays) || !is_list(layout) || LENGTH(arrays) != LENGTH(layout)) return NULL;
    EACH(i, arrays) {
        const int is_lent = node_in(ITEM(arrays, i)) != NULL;
        Object x = is_lent ? ((Box)ITEM(arrays, i))->inner : ITEM(arrays, i);
        if (!PyArray_CheckExact(x) || !(is_lent || PyArray_ISBEHAVED((Array)x))) return NULL;
        if (!has_layout((Array)x, ITEM(layout, i))) return NULL;
    }
    Py_RETURN_NONE;
}

/* Appends the items of a list that are at some positions. */
static int append_picked(Object list, Object items, Object positions) {
    Py_ssize_t at;
    if (!is_list(items) || !is_list(positions)) return 0;
    EACH(i, positions)
        if (!integer(ITEM(positions, i), &at) || at >= LENGTH(items) ||
            !append(list, ITEM(items, at)))
            return 0;
    return 1;
}

/* New arrays for pairs of a shape and a dtype. If there are `sizes`, the shapes follow the first.
 */
static Object empty_arrays(Object kinds, Object sizes) {
    OWNED arrays = is_list(kinds) ? PyList_New(0) : NULL;
    Py_ssize_t lengths[MOST_ENTRIES];
    if (!arrays) return NULL;
    EACH(i, kinds) {
        Object shape = sizes ? ITEM(sizes, i + 1) : ITEM(ITEM(kinds, i), 0);
        Object dtype = ITEM(ITEM(kinds, i), 1);
        if (read_shape(shape, lengths) < 0 || !PyArray_DescrCheck(dtype)) return NULL;
        OWNED array = PyArray_Empty(LENGTH(shape), lengths, (PyArray_Descr *)Py_NewRef(dtype), 0);
        if (!append(arrays, array)) return NULL;
    }
    return Py_NewRef(arrays);
}

FAST_PATH(fill, "Frame.fill") {
    Object self = args[0];
    OWNED sizes = OWN(self, _varies) == Py_True ? CALL_METHOD(_sizes, self) : NULL;
    OWNED fresh = PyErr_Occurred() ? NULL : empty_arrays(OWN(self, _fresh), sizes);
    OWNED arrays = fresh ? PyList_New(0) : NULL;
    if (!arrays || !append_picked(arrays, args[1], OWN(self, _inputs)) || !extend(arrays, fresh))
        return NULL;
    OWNED scratch =
        CALL_METHOD(reserve, OWN(self, _arena), sizes ? ITEM(sizes, 0) : OWN(self, _arena_size));
    OWNED arena = scratch ? PyNumber_Add(scratch, GLOBAL(_SCRATCH)) : NULL;
    OWNED words = arena ? Py_BuildValue("[OOOOO]", OWN(self, _threads), GLOBAL(_SCRATCH),
                                        GLOBAL(_DATA_OFFSET), scratch, arena)
                        : NULL;
    EACH(i, arrays) {
        OWNED id = words ? PyLong_FromVoidPtr(ITEM(arrays, i)) : NULL;
        if (!append(words, id)) return NULL;
    }
    Py_ssize_t outputs;
    if (!words || !append_picked(words, args[2], OWN(self, _numbers)) ||
        !integer(OWN(self, _outputs), &outputs) || outputs != LENGTH(fresh))
        return NULL;
    OWNED frame =
        PyObject_Vectorcall(OWN(self, _pack), PySequence_Fast_ITEMS(words), LENGTH(words), NULL);
    return frame ? PyTuple_Pack(3, fresh, arrays, frame) : NULL;
}
