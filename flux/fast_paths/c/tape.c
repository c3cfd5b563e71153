/* tracker/nodes.py and tape.py, and the product in elementwise rules, for small eager steps. */

FAST_PATH(node_init, "Node.__init__") {
    Object self = args[0];
    const int is_set = SET(self, primitive, args[1]) && SET(self, out, args[2]) &&
                       SET(self, args, args[3]) && SET(self, parents, args[4]);
    return is_set ? Py_NewRef(Py_None) : NULL;
}

FAST_PATH(hollow_init, "Hollow.__init__") {
    Object self = args[0];
    if (!PyArray_CheckExact(args[1])) return NULL;
    const Array x = (Array)args[1];
    OWNED shape = PyArray_IntTupleFromIntp(PyArray_NDIM(x), PyArray_DIMS(x));
    const int is_set = SET(self, shape, shape) && SET(self, dtype, (Object)PyArray_DESCR(x)) &&
                       !PyObject_SetAttr(self, NAME(origin), Py_None);
    return is_set ? Py_NewRef(Py_None) : NULL;
}

/* The bits of core/primitive.py, for as many operands as a long has room for. */
enum { RESULT = 1, OPERAND = 2, MOST_BITS = 30 };

FAST_PATH(keep, "Tape.keep") {
    Object self = args[0], node = args[1], constants = args[2];
    OWNED checkpoints = GET(self, checkpoints);
    OWNED primitive = GET(node, primitive);
    OWNED out = GET(node, out);
    OWNED values = GET(node, args);
    OWNED parents = GET(node, parents);
    OWNED nodes = GET(self, nodes);
    if (!is_list(nodes) || !is_list(parents) || !is_list(values) || LENGTH(values) > MOST_BITS ||
        !is_list(constants) || LENGTH(constants) || !PyArray_CheckExact(out) ||
        PyObject_IsTrue(checkpoints) || !is_true(self, NAME(is_frugal)))
        return NULL;
    unsigned long read = 0;
    EACH(k, parents) {
        OWNED bits = CALL_METHOD(reads, primitive, ITEM(ITEM(parents, k), 0));
        read |= bits ? PyLong_AsUnsignedLongMask(bits) : 0;
        if (PyErr_Occurred()) return NULL;
    }
    EACH(k, parents) {
        const long i = PyLong_AsLong(ITEM(ITEM(parents, k), 0));
        if (read & (unsigned long)OPERAND << i) continue;
        Object shaped = GET(ITEM(ITEM(parents, k), 1), out);
        if (!shaped || PyList_SetItem(values, i, shaped)) return NULL;
    }
    if (!(read & RESULT) && PyArray_NDIM((Array)out)) {
        OWNED hollow = CALL(GLOBAL(Hollow), out);
        if (!SET(node, out, hollow)) return NULL;
    }
    return append(nodes, node) ? Py_NewRef(Py_None) : NULL;
}

/* In a larger array, BLAS finds a NaN sooner. */
#define MOST_SCANNED 1024

FAST_PATH(has_nan, "_has_nan") {
    if (PyFloat_Check(args[0])) return PyBool_FromLong(isnan(PyFloat_AS_DOUBLE(args[0])));
    const Array x = (Array)args[0];
    if (!PyArray_CheckExact(x) || !PyArray_ISCARRAY_RO(x)) return NULL;
    const npy_intp size = PyArray_SIZE(x);
    const int type = PyArray_TYPE(x);
    if (size > MOST_SCANNED || (type != NPY_FLOAT && type != NPY_DOUBLE)) return NULL;
    const void *data = PyArray_DATA(x);
    for (npy_intp i = 0; i < size; i++)
        if (type == NPY_FLOAT ? isnan(((float *)data)[i]) : isnan(((double *)data)[i]))
            Py_RETURN_TRUE;
    Py_RETURN_FALSE;
}
