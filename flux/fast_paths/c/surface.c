/* numpy_api/surface.py, for the operators of every box, and shapes.py. */

FAST_PATH(binary, "_binary.<locals>.method") {
    Object self = args[0], other = args[1], is_reflected = args[2], primitive = args[3];
    if (!is_box(self) || are_objects_held()) return NULL;
    /* A class that is written in Python may be a sparse matrix's. */
    if (!is_box(other) && PyType_HasFeature(Py_TYPE(other), Py_TPFLAGS_HEAPTYPE)) return NULL;
    const int swaps = is_reflected == Py_True;
    return apply_by(self, primitive, (Object[]){swaps ? other : self, swaps ? self : other}, 2);
}

static int have_equal(Object property(Object), Object a, Object b) {
    OWNED first = property(a);
    OWNED second = first ? property(b) : NULL;
    return second && PyObject_RichCompareBool(first, second, Py_EQ) == 1;
}

FAST_PATH(in_place, "_in_place.<locals>.method") {
    Object self = args[0], operation = args[2];
    if (!is_traced(self)) return NULL;
    OWNED result = CALL(operation, self, args[1]);
    const Py_ssize_t ndim = result ? ndim_of(self) : -1;
    if (ndim == 0 && !links_in(self)) {
        OWNED is_source = CALL_METHOD(is_source, ((Box)self)->trace_, self);
        if (is_source == Py_False) return Py_NewRef(result);
    } else if (ndim > 0 && is_traced(result) && have_equal(shape_of, self, result) &&
               have_equal(dtype_of, self, result)) {
        return is_done(CALL(GLOBAL(assign), self, result, Py_None)) ? Py_NewRef(self) : NULL;
    }
    return CALL(GLOBAL(_updated), self, result);
}

FAST_PATH(array_ufunc, "NumpySurface.__array_ufunc__") {
    Object self = args[0], ufunc = args[1], method = args[2], operands = args[3];
    Object primitive = PyDict_GET_SIZE(args[4]) ? NULL : find(GLOBAL(UFUNCS), ufunc);
    if (!primitive || primitive == IMPORTED(ops.elementwise, power) || !is_box(self) ||
        !PyUnicode_Check(method) || PyUnicode_Compare(method, NAME(__call__)) || are_objects_held())
        return NULL;
    return apply_by(self, primitive, PySequence_Fast_ITEMS(operands), LENGTH(operands));
}

/* The fields of a Version. */
enum { FUNCTION, POSITIONS, KEYWORDS, KEEPS_ORDER };

/* Whether `call_function` would do no more than call this version. */
static int is_enough(Object version, Object function, Object given, Object options) {
    if (ITEM(version, KEEPS_ORDER) != Py_True) return 0;
    if (LENGTH(given) > PyFloat_AsDouble(ITEM(version, POSITIONS))) return 0;
    Object name, keywords = ITEM(version, KEYWORDS);
    for (Py_ssize_t next = 0; PyDict_Next(options, &next, &name, NULL);)
        if (!PyUnicode_Compare(name, NAME(out)) ||
            PySet_Contains(IMPORTED(numpy_api.dispatch, _REORDERING), name) ||
            (keywords != Py_None && !PySet_Contains(keywords, name)))
            return 0;
    if (LENGTH(given) <= 2) return 1;
    OWNED out = CALL(IMPORTED(numpy_api.dispatch, _from_out), function);
    return out && LENGTH(given) <= PyLong_AsSsize_t(ITEM(out, 0));
}

/* Calls `constant`, as `call_function` does for `np.zeros(shape, dtype, like=x)` and its kin. */
static Object constant_like(Object like, Object function, Object given, Object options) {
    Object value = find(IMPORTED(numpy_api.dispatch, _CONSTANTS), function);
    if (!value || !node_in(like) || !is_open(((Box)like)->trace_) || LENGTH(given) > 2 ||
        find(options, NAME(order)))
        return NULL;
    Object args[4] = {like, value}, constant = IMPORTED(numpy_api.shapes, constant);
    EACH(i, given) args[2 + i] = ITEM(given, i);
    return constant ? PyObject_VectorcallDict(constant, args, 2 + LENGTH(given), options) : NULL;
}

FAST_PATH(array_function, "NumpySurface.__array_function__") {
    Object function = args[1], given = args[3], options = args[4];
    Object version = find(IMPORTED(numpy_api.table, FUNCTIONS), function);
    if (!PyTuple_CheckExact(given) || !is_dict(options) || are_objects_held()) return NULL;
    if (!version) return constant_like(args[0], function, given, options);
    if (!is_enough(version, function, given, options)) return NULL;
    Object objection = IMPORTED(numpy_api.table, Unsupported);
    Object result = objection ? PyObject_Call(ITEM(version, FUNCTION), given, options) : NULL;
    /* A version that objects has done nothing, and will object to Python too. */
    if (!result && PyErr_ExceptionMatches(objection)) PyErr_Clear();
    return result;
}

FAST_PATH(power, "_power") {
    OWNED dtype = is_box(args[0]) && PyLong_CheckExact(args[1]) ? dtype_of(args[0]) : NULL;
    Py_ssize_t exponent;
    const int squares = dtype && PyArray_DescrCheck(dtype) &&
                        PyDataType_ISFLOAT((PyArray_Descr *)dtype) && integer(args[1], &exponent) &&
                        exponent == 2;
    return squares ? applied(IMPORTED(ops.elementwise, square), args[0]) : NULL;
}

/* Whether two shapes are equal but for axes of length 1. */
static int are_alike(const Py_ssize_t *a, Py_ssize_t m, const Py_ssize_t *b, Py_ssize_t n) {
    for (;; m--, n--) {
        while (m && a[m - 1] == 1) m--;
        while (n && b[n - 1] == 1) n--;
        if (!m || !n || a[m - 1] != b[n - 1]) return m == n && !m;
    }
}

/* Reads the lengths, and multiplies all but those of -1. Returns -1 if it cannot. */
static Py_ssize_t read_shape(Object shape, Py_ssize_t lengths[MOST_ENTRIES]) {
    Py_ssize_t size = 1;
    if (!shape || !PyTuple_CheckExact(shape) || LENGTH(shape) > MOST_ENTRIES) return -1;
    EACH(i, shape) {
        if (!integer(ITEM(shape, i), &lengths[i]) || lengths[i] < -1) return -1;
        if (lengths[i] >= 0 && __builtin_mul_overflow(size, lengths[i], &size)) return -1;
    }
    return size;
}

FAST_PATH(reshape, "reshape") {
    OWNED shape = is_box(args[0]) && args[2] == NAME(C) ? shape_of(args[0]) : NULL;
    OWNED wanted = PyLong_CheckExact(args[1]) ? PyTuple_Pack(1, args[1]) : Py_NewRef(args[1]);
    Py_ssize_t old[MOST_ENTRIES], new[MOST_ENTRIES];
    const Py_ssize_t size = read_shape(shape, old), known = read_shape(wanted, new);
    if (size <= 0 || known <= 0 || size % known) return NULL;
    int unknowns = 0;
    EACH(i, wanted)
        if (new[i] == -1) new[i] = size / known, unknowns++;
    if (unknowns > 1 || (!unknowns && known != size)) return NULL;
    OWNED lengths = PyArray_IntTupleFromIntp(LENGTH(wanted), new);
    OWNED view = CALL(GLOBAL(Reshape), lengths);
    const int is_surely_view = are_alike(old, LENGTH(shape), new, LENGTH(wanted));
    OWNED probe = is_surely_view ? Py_NewRef(Py_None) : GET(view, value);
    return CALL(GLOBAL(view_of), args[0], view, probe);
}

FAST_PATH(constant, "constant") {
    Object like = args[0], shape = args[2];
    Py_ssize_t lengths[MOST_ENTRIES];
    if (args[4] != NAME(C) || !is_setting(shape) || read_shape(shape, lengths) < 0) return NULL;
    OWNED scalar = CALL(GLOBAL(_scalar_like), like, args[1], args[3]);
    OWNED spread = CALL(GLOBAL(Broadcast), shape);
    OWNED filled = spread && is_box(scalar) ? applied(spread, scalar) : NULL;
    OWNED made = filled ? applied(IMPORTED(ops.elementwise, copy), filled) : NULL;
    Links links = made && LENGTH(shape) != 1 ? links_of(made) : NULL;
    if (links)
        Py_SETREF(*(LENGTH(shape) ? &links->is_ordered : &links->is_array), Py_NewRef(Py_True));
    return PyErr_Occurred() ? NULL : Py_XNewRef(made);
}
