/* What compiler/recording.py and indexing/in_place.py do at each write into an argument. */

FAST_PATH(families, "_families") {
    Object source;
    if (!is_dict(args[0])) return NULL;
    for (Py_ssize_t next = 0; PyDict_Next(args[0], &next, NULL, &source);)
        if (links_in(source) && has_children(links_in(source))) return NULL;
    return PyList_New(0);
}

/* For an array that a plan has computed, and that carries no gradient. */
FAST_PATH(plain_value, "_plain_value") {
    Object node = node_in(args[0]), value = node ? ((Box)args[0])->inner : NULL;
    if (!node || !IS_EXACTLY(node, IMPORTED(compiler.stretches.carried, Carried))) return NULL;
    OWNED tapes = PyArray_CheckExact(value) ? GET(node, tapes) : NULL;
    return tapes && !PyObject_IsTrue(tapes) ? Py_NewRef(value) : NULL;
}

static Object slice_of(struct entry span) {
    OWNED start = PyLong_FromSsize_t(span.start);
    OWNED stop = span.stop < 0 ? Py_NewRef(Py_None) : PyLong_FromSsize_t(span.stop);
    OWNED step = PyLong_FromSsize_t(span.step);
    return start && stop && step ? PySlice_New(start, stop, step) : NULL;
}

FAST_PATH(numpy_key, "numpy_key") {
    struct index index;
    OWNED key = read_index(args[0], &index) ? PyTuple_New(index.count) : NULL;
    for (Py_ssize_t i = 0; key && i < index.count; i++) {
        const struct entry at = index.entries[i];
        if (at.step && (at.step > 0 ? at.stop <= at.start : at.stop >= at.start)) return NULL;
        Object entry = at.step ? slice_of(at) : Py_NewRef(ITEM(args[0], i));
        if (!entry) return NULL;
        PyTuple_SET_ITEM(key, i, entry);
    }
    return Py_XNewRef(key);
}

/* As `_owner_of`. */
static Array owner_of(Array x) {
    Array owner = PyArray_BASE(x) ? (Array)PyArray_BASE(x) : x;
    return PyArray_Check(owner) && PyArray_CHKFLAGS(owner, NPY_ARRAY_OWNDATA) ? owner : NULL;
}

/* The position of `target`, if it owns its memory and none of the other `arrays` may share it. */
static Py_ssize_t lone_position(Object arrays, Object target) {
    Py_ssize_t found = -1;
    EACH(i, arrays) {
        Object x = ITEM(arrays, i), owner = (Object)owner_of((Array)x);
        if (!owner || (owner == target && (x != target || found >= 0))) return -1;
        if (owner == target) found = i;
    }
    return found;
}

static int is_among(Object x, Object list) {
    EACH(i, list)
        if (ITEM(list, i) == x) return 1;
    return 0;
}

FAST_PATH(lifted_from, "Guard.lifted_from") {
    Object self = args[0], target = args[1], arrays = OWN(self, _arrays);
    if (OWN(self, _limit) != GLOBAL(_SMALL) || !are_plain(arrays)) return NULL;
    const Py_ssize_t at = lone_position(arrays, target);
    OWNED mark = at < 0 ? NULL : mark_of(globals, (Array)target);
    if (!mark || PyObject_RichCompareBool(mark, ITEM(OWN(self, _marks), at), Py_EQ) != 1)
        return NULL;
    const int is_locked = is_among(target, OWN(self, _locked));
    if (is_locked) PyArray_ENABLEFLAGS((Array)target, NPY_ARRAY_WRITEABLE);
    Object result = PyObject_Call(args[2], args[3], NULL), kind, failure, traceback;
    PyErr_Fetch(&kind, &failure, &traceback);
    Object now = mark_of(globals, (Array)target);
    if (now) PyList_SetItem(OWN(self, _marks), at, now);
    if (is_locked && OWN(self, is_alone) == Py_True)
        PyArray_CLEARFLAGS((Array)target, NPY_ARRAY_WRITEABLE);
    PyErr_Restore(kind, failure, traceback);
    return result;
}
