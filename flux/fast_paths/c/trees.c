/* tree/flattening.py, parameters.py and unreachable_layers.py, and jit/arguments.py. */

/* The fields of a Container, and of an Entry. */
enum { CHILDREN, REBUILD, LABEL, REFILL };
enum { CONTAINER, PLACE, KEYS, PLACES };

/* The values of `contents`, and its `keys`, as tuples. */
static Object split(Object node, Object container, Object layer, Object *keys) {
    const int is_sequence = PyTuple_CheckExact(node) || PyList_CheckExact(node);
    OWNED children = is_sequence          ? NULL
                     : container == layer ? PyObject_GenericGetDict(node, NULL)
                                          : PyObject_CallOneArg(ITEM(container, CHILDREN), node);
    if (!is_sequence && !is_dict(children)) return NULL;
    const Py_ssize_t count = is_sequence ? LENGTH(node) : PyDict_GET_SIZE(children);
    OWNED values = is_sequence ? PySequence_Tuple(node) : PyTuple_New(count);
    if (!values || !(*keys = PyTuple_New(count))) return NULL;
    for (Py_ssize_t i = 0, next = 0; i < count; i++) {
        Object key, value;
        if (is_sequence) key = PyLong_FromSsize_t(i);
        else if (!PyDict_Next(children, &next, &key, &value)) return NULL;
        else Py_INCREF(key), PyTuple_SET_ITEM(values, i, Py_NewRef(value));
        if (!key) return NULL;
        PyTuple_SET_ITEM(*keys, i, key);
    }
    return Py_NewRef(values);
}

struct walk {
    Object globals, containers, layer, flags;
    Object seen, leaves, owners, inner, layout, in_layers, has_frozen;
};

static Object add_inner(struct walk *walk, Object node) {
    return append(walk->inner, node) ? PyLong_FromSsize_t(-LENGTH(walk->inner)) : NULL;
}

static Object enter(struct walk *walk, Object node, Object owner, int depth) {
    Object globals = walk->globals;
    Object container = PyDict_GetItemWithError(walk->containers, (Object)Py_TYPE(node));
    if (container == Py_None) {
        const int is_noted = append(walk->leaves, node) && append(walk->owners, owner);
        return is_noted ? PyLong_FromSsize_t(LENGTH(walk->leaves) - 1) : NULL;
    }
    OWNED id = container && depth < 200 ? PyLong_FromVoidPtr(node) : NULL;
    OWNED place = Py_XNewRef(find(walk->seen, id));
    if (place || !id) return Py_XNewRef(place);
    if (!store(walk->seen, id, place = add_inner(walk, node))) return NULL;
    const int is_layer = container == walk->layer;
    if (is_layer) {
        if (is_true(owner = node, NAME(_frozen))) walk->has_frozen = Py_True;
    } else if (!IS_A(owner, GLOBAL(LayerBase))) {
        owner = container == GLOBAL(RECORD) ? node : owner;
    } else if (ITEM(container, REFILL) != Py_None && !append(walk->in_layers, place)) {
        return NULL;
    }
    OWNED keys = NULL;
    OWNED values = PyErr_Occurred() ? NULL : split(node, container, walk->layer, &keys);
    OWNED places = values ? PyTuple_New(LENGTH(values)) : NULL;
    for (Py_ssize_t i = 0; places && i < LENGTH(values); i++) {
        const int is_flag = is_layer && PySet_Contains(walk->flags, ITEM(keys, i));
        Object child = ITEM(values, i);
        Object at = is_flag ? add_inner(walk, child) : enter(walk, child, owner, depth + 1);
        if (!at) return NULL;
        PyTuple_SET_ITEM(places, i, at);
    }
    OWNED entry = places ? PyTuple_Pack(4, container, place, keys, places) : NULL;
    return append(walk->layout, entry) ? Py_NewRef(place) : NULL;
}

/* Whether boxes may lie in an array of objects, which only the Python looks for. */
static int are_objects_held(void) {
    Object variable = IMPORTED(tree.flattening, held);
    OWNED boxes = NULL;
    if (!variable || PyContextVar_Get(variable, NULL, &boxes)) return 1;
    return is_list(boxes) && LENGTH(boxes);
}

FAST_PATH(flatten, "Flattened.__init__") {
    if (are_objects_held()) return NULL;
    OWNED seen = PyDict_New();
    OWNED leaves = PyList_New(0);
    OWNED owners = PyList_New(0);
    OWNED inner = PyList_New(0);
    OWNED layout = PyList_New(0);
    OWNED in_layers = PyList_New(0);
    struct walk walk = {
        globals, GLOBAL(CONTAINERS), GLOBAL(LAYER), GLOBAL(FLAGS), seen, leaves, owners, inner,
        layout,  in_layers,          Py_False};
    OWNED place = PyErr_Occurred() ? NULL : enter(&walk, args[1], Py_None, 0);
    Object self = args[0];
    const int is_set = place && !PyList_Reverse(inner) && SET(self, tree, args[1]) &&
                       SET(self, leaves, leaves) && SET(self, owners, owners) &&
                       SET(self, inner, inner) && SET(self, layout, layout) &&
                       SET(self, has_frozen, walk.has_frozen) && SET(self, _in_layers, in_layers);
    return is_set ? Py_NewRef(Py_None) : NULL;
}

static Object *part(Object parts, Object place) {
    const Py_ssize_t i = PyLong_AsSsize_t(place);
    return PySequence_Fast_ITEMS(parts) + (i < 0 ? i + LENGTH(parts) : i);
}

static Object children_at(Object nodes, Object keys, Object places) {
    OWNED children = PyDict_New();
    EACH(i, keys)
        if (!store(children, ITEM(keys, i), *part(nodes, ITEM(places, i)))) return NULL;
    return Py_XNewRef(children);
}

FAST_PATH(parts, "Flattened.parts") {
    Object scope = args[2], layer = GLOBAL(LAYER);
    OWNED leaves = GET(args[0], leaves);
    OWNED inner = GET(args[0], inner);
    OWNED layout = GET(args[0], layout);
    if (!layout || !is_list(args[1]) || LENGTH(args[1]) != LENGTH(leaves)) return NULL;
    OWNED old = PySequence_Concat(leaves, inner);
    OWNED new = old ? PySequence_Concat(args[1], inner) : NULL;
    if (!new) return NULL;
    EACH(n, layout) {
        if (ITEM(ITEM(layout, n), CONTAINER) != layer) continue;
        Object *node = part(new, ITEM(ITEM(layout, n), PLACE));
        PyTypeObject *type = Py_TYPE(*node);
        Object copy = type->tp_new == PyBaseObject_Type.tp_new ? type->tp_alloc(type, 0) : NULL;
        if (!copy) return NULL;
        Py_SETREF(*node, copy);
    }
    EACH(n, layout) {
        Object entry = ITEM(layout, n), container = ITEM(entry, CONTAINER);
        Object places = ITEM(entry, PLACES), *node = part(new, ITEM(entry, PLACE)), copy;
        int differs =
            container == layer || (args[3] == Py_False && ITEM(container, REFILL) != Py_None);
        EACH(i, places)
            differs = differs || *part(new, ITEM(places, i)) != *part(old, ITEM(places, i));
        if (!differs) continue;
        if (PyTuple_CheckExact(*node) || (PyList_CheckExact(*node) && scope == Py_None)) {
            copy = PyTuple_Check(*node) ? PyTuple_New(LENGTH(places)) : PyList_New(LENGTH(places));
            if (!copy) return NULL;
            EACH(i, places) PySequence_Fast_ITEMS(copy)[i] = Py_NewRef(*part(new, ITEM(places, i)));
            Py_SETREF(*node, copy);
            continue;
        }
        OWNED children = children_at(new, ITEM(entry, KEYS), places);
        if (!children) return NULL;
        if (container == layer) {
            if (scope != Py_None && !store(children, NAME(_scope), scope)) return NULL;
            if (PyObject_GenericSetDict(*node, children, NULL)) return NULL;
        } else {
            Object call[] = {args[0], container, ITEM(entry, PLACE), children, scope};
            if (!(copy = PyObject_VectorcallMethod(NAME(_refilled), call, 5, NULL))) return NULL;
            Py_SETREF(*node, copy);
        }
    }
    return Py_NewRef(new);
}

/* Whether a layer has the very keys and children of its entry. */
static int holds(Object layer, Object entry, Object parts) {
    OWNED children = PyObject_GenericGetDict(layer, NULL);
    Object keys = ITEM(entry, KEYS), key, child;
    if (!is_dict(children) || PyDict_GET_SIZE(children) != LENGTH(keys)) return 0;
    for (Py_ssize_t i = 0, next = 0; PyDict_Next(children, &next, &key, &child); i++)
        if (key != ITEM(keys, i) || child != *part(parts, ITEM(ITEM(entry, PLACES), i))) return 0;
    return 1;
}

FAST_PATH(is_intact, "Flattened.is_intact") {
    Object parts = args[1], layer = GLOBAL(LAYER);
    OWNED layout = GET(args[0], layout);
    if (!layout || !is_list(parts)) return NULL;
    EACH(n, layout) {
        Object entry = ITEM(layout, n), container = ITEM(entry, CONTAINER);
        if (ITEM(container, REFILL) == Py_None) continue;
        if (container == layer) {
            if (!holds(*part(parts, ITEM(entry, PLACE)), entry, parts)) return NULL;
            continue;
        }
        OWNED keys = NULL;
        OWNED values = split(*part(parts, ITEM(entry, PLACE)), container, layer, &keys);
        if (!values || PyObject_RichCompareBool(keys, ITEM(entry, KEYS), Py_EQ) != 1) return NULL;
        EACH(i, values)
            if (ITEM(values, i) != *part(parts, ITEM(ITEM(entry, PLACES), i))) return NULL;
    }
    Py_RETURN_TRUE;
}

FAST_PATH(swapped, "Flattened.swapped") {
    OWNED leaves = GET(args[0], leaves);
    OWNED found = leaves && is_dict(args[1]) ? PyList_New(0) : NULL;
    if (!found) return NULL;
    EACH(i, leaves) {
        OWNED id = PyLong_FromVoidPtr(ITEM(leaves, i));
        Object swap = find(args[1], id);
        if (!id || !append(found, swap ? swap : ITEM(leaves, i))) return NULL;
    }
    return Py_NewRef(found);
}

FAST_PATH(sorted_leaves, "_sorted_leaves") {
    OWNED found = PyDict_New();
    OWNED others = PyList_New(0);
    OWNED stateful = PyList_New(0);
    EACH(i, args[0]) {
        Object leaf = ITEM(args[0], i);
        OWNED dtype = PyObject_IsInstance(leaf, GLOBAL(ARRAY_TYPES)) ? GET(leaf, dtype) : NULL;
        if (PyErr_Occurred() || (dtype && !PyArray_DescrCheck(dtype))) return NULL;
        const PyArray_Descr *const type = (PyArray_Descr *)dtype;
        const int is_parameter = type && (type->kind == 'f' || type->kind == 'c' ||
                                          !strcmp(type->typeobj->tp_name, "ml_dtypes.bfloat16"));
        OWNED key = is_parameter ? PyLong_FromVoidPtr(leaf) : PyLong_FromSsize_t(i);
        if (is_parameter ? !store(found, key, leaf) : !append(others, key)) return NULL;
        if (!is_parameter && !PySet_Contains(GLOBAL(SETTINGS), (Object)Py_TYPE(leaf)) &&
            !append(stateful, leaf))
            return NULL;
    }
    return PyErr_Occurred() ? NULL : PyTuple_Pack(3, found, others, stateful);
}

FAST_PATH(refuse_overlaps, "refuse_overlaps") {
    if (!is_list(args[1])) return NULL;
    EACH(i, args[1]) {
        Object x = ITEM(args[1], i);
        if (PyArray_Check(x) ? PyArray_BASE((Array)x) != NULL : is_on_device(x)) return NULL;
    }
    Py_RETURN_NONE;
}

FAST_PATH(is_inert, "is_inert") {
    PyFunctionObject *f = PyFunction_Check(args[0]) ? (PyFunctionObject *)args[0] : NULL;
    if (!f) return NULL;
    if (PyUnicode_Compare(f->func_qualname, f->func_name)) Py_RETURN_FALSE;
    for (int depth = 0; depth < 20; depth++) {
        Object home = find(f->func_globals, NAME(__name__));
        if (!home || !PyUnicode_Check(home)) return NULL;
        if (PyUnicode_Tailmatch(home, NAME(flux.), 0, PY_SSIZE_T_MAX, -1) <= 0) Py_RETURN_FALSE;
        Object wrapped = f->func_dict ? find(f->func_dict, NAME(__wrapped__)) : NULL;
        if (!wrapped) Py_RETURN_TRUE;
        if (!PyFunction_Check(wrapped)) return NULL;
        f = (PyFunctionObject *)wrapped;
    }
    return NULL;
}

FAST_PATH(lent, "_lent") {
    OWNED leaves = is_list(args[0]) ? PyList_GetSlice(args[0], 0, PY_SSIZE_T_MAX) : NULL;
    OWNED others = leaves ? PyList_New(0) : NULL;
    Object settings = GLOBAL(SETTINGS);
    if (!others) return NULL;
    EACH(i, leaves) {
        Object leaf = ITEM(leaves, i);
        if (PyArray_CheckExact(leaf)) {
            Object box = CALL(args[1], leaf);
            if (!box || PyList_SetItem(leaves, i, box)) return NULL;
        } else if (!PySet_Contains(settings, (Object)Py_TYPE(leaf))) {
            OWNED position = PyLong_FromSsize_t(i);
            if (!append(others, position)) return NULL;
        }
    }
    return PyTuple_Pack(2, leaves, others);
}
