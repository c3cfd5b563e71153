/* compiler/varying.py and backends/cpu/executable.py, for sizes that are known to vary. */

#define MOST_VARYING 8

/* The fields of a _Choice. */
enum { SIZE, VARIABLE, ADMITS, AFTER };

/* The first of `choices` that admits `value`, borrowed. */
static Object admitting(Object choices, Object value) {
    if (!is_list(choices)) return NULL;
    EACH(i, choices) {
        OWNED admits = CALL(ITEM(ITEM(choices, i), ADMITS), value);
        if (admits != Py_False) return admits == Py_True ? ITEM(choices, i) : NULL;
    }
    return NULL;
}

FAST_PATH(sizes_at, "Sizes.at") {
    Object self = args[0], values = args[2], site = find(OWN(self, _sites), args[1]);
    if (!site || OWN(site, key) != Py_None) return NULL;
    Object fixed = OWN(site, fixed), varying = OWN(site, varying), next = OWN(self, _next);
    OWNED before = Py_NewRef(OWN(site, values));
    if (!LENGTH(varying) || LENGTH(varying) > MOST_VARYING) return NULL;
    EACH(n, fixed) {
        const Py_ssize_t i = PyLong_AsSsize_t(ITEM(fixed, n));
        if (PyObject_RichCompareBool(ITEM(values, i), ITEM(before, i), Py_EQ) != 1) return NULL;
    }
    Object chosen[MOST_VARYING];
    EACH(n, varying) {
        Object choices = look_up(next, (Object[]){site, ITEM(varying, n)}, 2);
        if (!(chosen[n] = admitting(choices, ITEM(values, PyLong_AsSsize_t(ITEM(varying, n))))))
            return NULL;
        if (ITEM(chosen[n], VARIABLE) != Py_None) next = ITEM(chosen[n], AFTER);
    }
    OWNED sizes = PySequence_List(values);
    EACH(n, varying) {
        const Py_ssize_t i = PyLong_AsSsize_t(ITEM(varying, n));
        Object variable = ITEM(chosen[n], VARIABLE);
        if (!sizes || PyList_SetItem(sizes, i, Py_NewRef(ITEM(chosen[n], SIZE)))) return NULL;
        if (variable != Py_None && !store(OWN(self, bound), variable, ITEM(before, i))) return NULL;
    }
    return SET(self, _next, next) && SET(site, values, values) ? Py_NewRef(sizes) : NULL;
}

FAST_PATH(fill_gaps, "_fill_gaps") {
    Object gaps = args[0], values = args[1];
    if (!is_list(gaps) || !PyTuple_CheckExact(values) || LENGTH(gaps) != LENGTH(values))
        return NULL;
    EACH(i, gaps) {
        const int64_t value = PyLong_AsLongLong(ITEM(values, i));
        if (value == -1 && PyErr_Occurred()) return NULL;
        *(int64_t *)PyMemoryView_GET_BUFFER(ITEM(gaps, i))->buf = value;
    }
    Py_RETURN_NONE;
}
