/* tracker/watching.py and what it calls, for a model of plain parameters inside a recording. */

static int is_empty(Object sequence) {
    return sequence && (PyList_Check(sequence) || PyTuple_Check(sequence)) && !LENGTH(sequence);
}

FAST_PATH(borrow_all, "Loan.borrow_all") {
    if (!is_list(args[1]) || !is_empty(OWN(args[0], _arrays))) return NULL;
    EACH(i, args[1])
        if (!is_traced(ITEM(args[1], i))) return NULL;
    return Py_NewRef(args[1]);
}

FAST_PATH(watch_numbers, "Watched._watch_numbers") {
    OWNED parameters = GET(args[0], parameters);
    OWNED others = GET(parameters, others);
    OWNED flat = GET(parameters, flat);
    OWNED owners = GET(flat, owners);
    if (!is_list(others) || !is_list(owners) || !is_list(args[2])) return NULL;
    EACH(i, others) {
        if (*part(owners, ITEM(others, i)) == Py_None) return NULL;
        OWNED is_inert = CALL(GLOBAL(is_inert), *part(args[2], ITEM(others, i)));
        if (is_inert != Py_True) return NULL;
    }
    Py_RETURN_NONE;
}

FAST_PATH(gradient, "Watched.gradient") {
    Object grads = args[1];
    OWNED parameters = GET(args[0], parameters);
    OWNED trained = GET(parameters, trained);
    OWNED frozen = GET(parameters, frozen);
    OWNED blanks = GET(args[0], _blanks);
    OWNED numbers = GET(args[0], _numbers);
    if (!is_empty(frozen) || !is_empty(blanks) || !is_empty(numbers) || !is_list(trained) ||
        !is_list(grads) || LENGTH(grads) < LENGTH(trained))
        return NULL;
    OWNED swaps = PyDict_New();
    EACH(i, trained) {
        OWNED id = ndim_of(ITEM(trained, i)) > 0 ? PyLong_FromVoidPtr(ITEM(trained, i)) : NULL;
        if (!store(swaps, id, ITEM(grads, i))) return NULL;
    }
    OWNED flat = GET(parameters, flat);
    OWNED leaves = CALL_METHOD(swapped, flat, swaps);
    OWNED nodes = CALL_METHOD(parts, flat, leaves, Py_None, Py_False);
    OWNED stage = is_list(nodes) ? CALL_METHOD(get, GLOBAL(recording)) : NULL;
    if (!stage) return NULL;
    Object tree = ITEM(nodes, LENGTH(nodes) - 1);
    if (stage == Py_None) return Py_NewRef(tree);
    OWNED known = GET(stage, gradients);
    OWNED id = PyLong_FromVoidPtr(tree);
    OWNED own = PyList_GetSlice(grads, 0, LENGTH(trained));
    OWNED made_of = own ? PyTuple_Pack(3, parameters, own, nodes) : NULL;
    return store(known, id, made_of) ? Py_NewRef(tree) : NULL;
}

FAST_PATH(gradients, "GraphTape.gradients") {
    Object grads = args[1], sources = args[2];
    if (!is_list(grads) || !is_list(sources) || LENGTH(grads) != LENGTH(sources)) return NULL;
    EACH(i, grads) {
        OWNED dtype = node_in(ITEM(grads, i)) ? dtype_of(ITEM(grads, i)) : NULL;
        OWNED wanted = dtype ? GET(ITEM(sources, i), dtype) : NULL;
        if (!dtype || dtype != wanted) return NULL;
    }
    OWNED builder = GET(args[0], _builder);
    EACH(i, grads)
        if (!builder || !append_weakly(OWN(builder, boxes), ITEM(grads, i))) return NULL;
    return Py_NewRef(grads);
}
