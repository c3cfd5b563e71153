/* compiler/builder.py and recording.py. Making a node that the table lacks is left to Python. */

#define MOST_OPERANDS 16
#define RECORDED_ARRAY IMPORTED(compiler.builder, RecordedArray)

FAST_PATH(box_init, "Box.__init__") {
    if (!is_box(args[0])) return NULL;
    fill_box((Box)args[0], args[1], args[2], args[3]);
    Py_RETURN_NONE;
}

static Object new_box(Object inner, Object node, Object trace) {
    PyTypeObject *type = (PyTypeObject *)RECORDED_ARRAY;
    Object made = type->tp_alloc(type, 0);
    if (made) fill_box((Box)made, inner, node, trace);
    return made;
}

/* The node of `x`, if it is one of the builder's own arrays. */
static Object own_node(Object self, Object x) {
    return IS_EXACTLY(x, RECORDED_ARRAY) && ((Box)x)->trace_ == self ? ((Box)x)->node : NULL;
}

#define NODE(node, name) SLOT(node, compiler.graph, Node, name)

static Object node_in(Object x) {
    Object node = x && IS_EXACTLY(x, RECORDED_ARRAY) ? ((Box)x)->node : NULL;
    return node && IS_A(node, IMPORTED(compiler.graph, Node)) ? node : NULL;
}

/* `x.shape` and `x.dtype`, for any array. */
static Object shape_of(Object x) {
    Object node = node_in(x);
    return node && NODE(node, varies) == Py_False ? Py_XNewRef(NODE(node, shape)) : GET(x, shape);
}

static Object dtype_of(Object x) {
    Object node = node_in(x);
    return node ? Py_XNewRef(NODE(node, dtype)) : GET(x, dtype);
}

static Py_ssize_t ndim_of(Object x) {
    Object node = node_in(x);
    OWNED shape = node ? Py_XNewRef(NODE(node, shape)) : GET(x, shape);
    return shape && PyTuple_Check(shape) ? LENGTH(shape) : -1;
}

FAST_PATH(fixed_shape, "RecordedArray.shape") {
    Object node = node_in(args[0]);
    return node && NODE(node, varies) == Py_False ? Py_XNewRef(NODE(node, shape)) : NULL;
}

FAST_PATH(ndim, "Box.ndim") {
    const Py_ssize_t count = ndim_of(args[0]);
    return count < 0 ? NULL : PyLong_FromSsize_t(count);
}

static int is_open(Object trace) { return SLOT(trace, core.trace, Trace, open) == Py_True; }

/* An attribute that an object has set on itself, borrowed. It is mostly where it was last time. */
#define OWN(self, name)                                                                            \
    ({                                                                                             \
        static Py_ssize_t position;                                                                \
        own(self, NAME(name), &position);                                                          \
    })

static Object own(Object self, Object name, Py_ssize_t *position) {
    OWNED attributes = PyObject_GenericGetDict(self, NULL);
    Object key, value;
    Py_ssize_t next = *position;
    if (!attributes) return NULL;
    if (PyDict_Next(attributes, &next, &key, &value) && key == name) return value;
    for (*position = next = 0; PyDict_Next(attributes, &next, &key, &value); *position = next)
        if (key == name) return value;
    return NULL;
}

static int is_true(Object x, Object name) {
    OWNED value = PyErr_Occurred() ? NULL : PyObject_GetAttr(x, name);
    return value == Py_True;
}

static int extend(Object list, Object more) {
    return is_list(list) && !PyList_SetSlice(list, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, more);
}

static Object length_of(Object list) {
    return is_list(list) ? PyLong_FromSsize_t(LENGTH(list)) : NULL;
}

static Object look_up(Object table, Object const *parts, Py_ssize_t count) {
    OWNED key = are_given(parts, count) ? packed(parts, count) : NULL;
    return find(table, key);
}

static int is_few(Object operands) {
    return (PyTuple_Check(operands) || PyList_Check(operands)) && LENGTH(operands) <= MOST_OPERANDS;
}

FAST_PATH(device, "RecordedArray.device") {
    return PyArray_CheckExact(((Box)args[0])->inner) ? Py_XNewRef(NAME(cpu)) : NULL;
}

FAST_PATH(box, "GraphBuilder.box") {
    OWNED made = new_box(Py_None, args[1], args[0]);
    return append_weakly(OWN(args[0], boxes), made) ? Py_NewRef(made) : NULL;
}

FAST_PATH(glimpse, "Carrier.glimpse") {
    OWNED made = new_box(Py_None, args[1], args[0]);
    return append_weakly(OWN(args[0], glimpses), made) ? Py_NewRef(made) : NULL;
}

FAST_PATH(snapshot, "RecordedArray.snapshot") {
    Object node = node_in(args[0]), trace = node ? ((Box)args[0])->trace_ : NULL;
    return node && is_open(trace) ? box(globals, (Object[]){trace, node}) : NULL;
}

static int is_number(Object x) {
    int overflow = 1;
    if (PyLong_CheckExact(x))
        overflow = PyLong_AsLongLongAndOverflow(x, &overflow) == LLONG_MIN || overflow;
    return PyFloat_CheckExact(x) || !overflow;
}

static Object input_node(Object table, Py_ssize_t ordinal, Array x) {
    if (!PyArray_ISALIGNED(x)) return NULL;
    OWNED position = PyLong_FromSsize_t(ordinal);
    OWNED shape = PyArray_IntTupleFromIntp(PyArray_NDIM(x), PyArray_DIMS(x));
    OWNED strides = PyArray_IntTupleFromIntp(PyArray_NDIM(x), PyArray_STRIDES(x));
    Object key[] = {position, shape, strides, (Object)PyArray_DESCR(x), Py_True};
    return look_up(table, key, 5);
}

/* As `copied`, for one of NumPy's floats, or an array of just one. */
static Object copied_scalar(Object x) {
    if (PyArray_CheckAnyScalarExact(x) && PyArray_IsScalar(x, Floating))
        return PyArray_FromScalar(x, NULL);
    const int fits = PyArray_CheckExact(x) && !PyArray_NDIM((Array)x) &&
                     PyArray_ISFLOAT((Array)x) && PyArray_ISNOTSWAPPED((Array)x);
    return fits ? PyArray_NewCopy((Array)x, NPY_KEEPORDER) : NULL;
}

/* Finds the node of an operation in the table. A `scalar` among its operands is a new input. */
static Object node_of(Object self, Object primitive, Object const *operands, Py_ssize_t count,
                      Object *scalar) {
    Object table = OWN(self, table), list, key[1 + MOST_OPERANDS];
    key[0] = primitive;
    for (Py_ssize_t i = 0, taken = 0; i < count; i++) {
        Object x = operands[i];
        if ((key[i + 1] = own_node(self, x))) continue;
        if (is_number(x) && is_list(list = OWN(self, numbers))) {
            OWNED ordinal = PyLong_FromSsize_t(LENGTH(list) + taken++);
            key[i + 1] = look_up(table, (Object[]){ordinal, (Object)Py_TYPE(x)}, 2);
        } else if (!*scalar && (*scalar = copied_scalar(x))) {
            if (is_list(list = OWN(self, arrays)))
                key[i + 1] = input_node(table, LENGTH(list), (Array)*scalar);
        }
        if (!key[i + 1]) return NULL;
    }
    return look_up(table, key, 1 + count);
}

/* The table of a long loop is far larger than the processor's cache, and a search waits for memory
   several times. But a call mostly repeats the one before, so the table also has a list, the route,
   of what was last found at each position among the nodes, checks aside. That is read in order. */
struct step {
    Object primitive, operands[2]; /* a node, the type of a number, or None */
    Object numbers;                /* how many came before, if it takes any */
    Object node;
};
#define STEP_LENGTH (Py_ssize_t)(sizeof(struct step) / sizeof(Object))

static struct step *step_at(Object table, Py_ssize_t position) {
    Object route = find(table, NAME(route));
    if (!route) {
        OWNED empty = is_dict(table) ? PyList_New(0) : NULL;
        if (!store(table, NAME(route), route = empty)) return NULL;
    }
    while (LENGTH(route) < (position + 1) * STEP_LENGTH)
        if (!append(route, Py_None)) return NULL;
    struct step *step = (struct step *)PySequence_Fast_ITEMS(route) + position;
    if (LENGTH(route) > (position + 9) * STEP_LENGTH) __builtin_prefetch(step[8].node, 1);
    __builtin_prefetch(step + 32);
    return step;
}

static void note_step(Object table, Py_ssize_t position, struct step now) {
    struct step *step = step_at(table, position);
    if (!step) return;
    struct step old = *step;
    for (Py_ssize_t i = 0; i < STEP_LENGTH; i++) Py_INCREF(((Object *)&now)[i]);
    *step = now;
    for (Py_ssize_t i = 0; i < STEP_LENGTH; i++) Py_DECREF(((Object *)&old)[i]);
}

/* Adds a node to the program, and returns an array for it. */
static Object noted(Object self, Object node, int is_check) {
    if (is_check && !append(OWN(self, checks), node)) return NULL;
    OWNED made = append(OWN(self, nodes), node) ? new_box(Py_None, node, self) : NULL;
    return append_weakly(OWN(self, boxes), made) ? Py_NewRef(made) : NULL;
}

static int is_carried(Object self, Object x) {
    Object node = own_node(self, x);
    return node && IS_EXACTLY(node, IMPORTED(compiler.stretches.carried, Carried));
}

/* As `_carried_in`. It fails where there are so many carried values that Python might cut first. */
static int carry_in(Object self, Object const *operands, Py_ssize_t count) {
    Py_ssize_t carried = 0;
    for (Py_ssize_t i = 0; i < count; i++) carried += is_carried(self, operands[i]);
    if (!carried) return 1;
    Object most_parts = IMPORTED(compiler.stretches.builder, _MANY_PARTS);
    Object most_cuts = IMPORTED(compiler.stretches.builder, _MOST_CUTS_DRAWN_ON);
    if (!most_parts || !most_cuts || carried >= PyLong_AsSsize_t(most_parts) ||
        PySet_Size(OWN(self, drawn_on)) >= PyLong_AsSsize_t(most_cuts))
        return 0;
    for (Py_ssize_t i = 0; i < count; i++)
        if (is_carried(self, operands[i]) && !is_done(CALL_METHOD(node_of, self, operands[i])))
            return 0;
    return 1;
}

/* For an operation on the builder's own arrays that is new, or has carried operands, or settings
   that vary. */
static Object record_slowly(Object self, Object primitive, Object const *operands,
                            Py_ssize_t count) {
    Object parts[1 + MOST_OPERANDS] = {primitive};
    for (Py_ssize_t i = 0; i < count; i++)
        if (!own_node(self, operands[i])) return NULL;
    if (is_true(primitive, NAME(per_call)) || PyErr_Occurred() || !carry_in(self, operands, count))
        return NULL;
    for (Py_ssize_t i = 0; i < count; i++) parts[i + 1] = own_node(self, operands[i]);
    OWNED key = are_given(parts, 1 + count) ? packed(parts, 1 + count) : NULL;
    OWNED node = Py_XNewRef(find(OWN(self, table), key));
    if (!node) node = CALL_METHOD(_new_node, self, key);
    return node ? noted(self, node, is_true(primitive, NAME(is_check))) : NULL;
}

static Object record(Object self, Object primitive, Object const *operands, Py_ssize_t count) {
    if (!is_open(self)) return NULL;
    Object table = OWN(self, table), nodes = OWN(self, nodes);
    if (!table || !is_list(nodes)) return NULL;
    Object numbers = NULL, kinds[MOST_OPERANDS] = {Py_None, Py_None};
    for (Py_ssize_t i = 0; i < count; i++) {
        kinds[i] = is_number(operands[i]) ? (Object)Py_TYPE(operands[i]) : NULL;
        if (!kinds[i]) kinds[i] = own_node(self, operands[i]);
        else if (!is_list(numbers = OWN(self, numbers))) return NULL;
    }
    const struct step *step =
        count <= 2 && kinds[0] && kinds[1] ? step_at(table, LENGTH(nodes)) : NULL;
    const int is_as_before = step && step->primitive == primitive &&
                             step->operands[0] == kinds[0] && step->operands[1] == kinds[1] &&
                             (!numbers || PyLong_AsSsize_t(step->numbers) == LENGTH(numbers));
    OWNED scalar = NULL;
    OWNED node =
        Py_XNewRef(is_as_before ? step->node : node_of(self, primitive, operands, count, &scalar));
    const int is_check = !is_as_before && is_true(primitive, NAME(is_check));
    if (step && !is_as_before && !PyErr_Occurred()) {
        OWNED taken = node && numbers ? length_of(numbers) : Py_NewRef(Py_None);
        const struct step blank = {Py_None, {Py_None, Py_None}, Py_None, Py_None};
        const struct step now = {primitive, {kinds[0], kinds[1]}, taken, node};
        note_step(table, LENGTH(nodes), node && taken && !is_check ? now : blank);
    }
    if (!node) return PyErr_Occurred() ? NULL : record_slowly(self, primitive, operands, count);
    if (scalar && !append(OWN(self, arrays), scalar)) return NULL;
    for (Py_ssize_t i = 0; numbers && i < count; i++)
        if (is_number(operands[i]) && !append(numbers, operands[i])) return NULL;
    return noted(self, node, is_check);
}

FAST_PATH(apply, "GraphBuilder.apply") {
    if (!is_few(args[2])) return NULL;
    return record(args[0], args[1], PySequence_Fast_ITEMS(args[2]), LENGTH(args[2]));
}

/* `box.trace_.apply(primitive, operands)`, for any box. */
static Object apply_by(Object box, Object primitive, Object const *operands, Py_ssize_t count) {
    OWNED trace = are_given(operands, count) && primitive ? Py_NewRef(((Box)box)->trace_) : NULL;
    if (!trace) return NULL;
    if (IS_EXACTLY(trace, IMPORTED(compiler.recording, Recording)) && count <= MOST_OPERANDS) {
        Object result = record(trace, primitive, operands, count);
        if (result || PyErr_Occurred()) return result;
    }
    OWNED all = packed(operands, count);
    return CALL_METHOD(apply, trace, primitive, all);
}

/* `primitive(box)`. */
static Object applied(Object primitive, Object box) { return apply_by(box, primitive, &box, 1); }

static Object first_box(Object operands) {
    EACH(i, operands)
        if (is_box(ITEM(operands, i))) return ITEM(operands, i);
    return NULL;
}

FAST_PATH(call_primitive, "Primitive.__call__") {
    Object primitive = args[0], operands = args[1], box = first_box(operands);
    if (box) return apply_by(box, primitive, PySequence_Fast_ITEMS(operands), LENGTH(operands));
    OWNED value = GET(primitive, value);
    return value ? PyObject_Call(value, operands, NULL) : NULL;
}

FAST_PATH(pure, "pure.<locals>.call") {
    Object operands = args[0], f = args[1], box = first_box(operands);
    if (!box || !IS_EXACTLY(box, RECORDED_ARRAY)) return PyObject_Call(f, operands, NULL);
    OWNED trace = Py_NewRef(((Box)box)->trace_);
    return CALL_METHOD(call_pure, trace, f, operands);
}

static int is_setting(Object x) {
    if (PyTuple_CheckExact(x)) {
        EACH(i, x)
            if (!PyLong_CheckExact(ITEM(x, i))) return 0;
        return 1;
    }
    if (PyFloat_CheckExact(x)) return fabs(fmod(PyFloat_AS_DOUBLE(x), 1)) > 0;
    return x == Py_None || PyLong_CheckExact(x) || PyBool_Check(x) || PyUnicode_CheckExact(x) ||
           PyType_CheckExact(x) || PyArray_DescrCheck(x);
}

FAST_PATH(call_pure, "GraphBuilder.call_pure") {
    Object self = args[0], operands = args[2];
    if (!is_few(operands) || !is_open(self)) return NULL;
    OWNED arrays = length_of(OWN(self, arrays));
    OWNED numbers = length_of(OWN(self, numbers));
    Object key[3 + MOST_OPERANDS] = {arrays, numbers, args[1]};
    EACH(i, operands) {
        Object x = ITEM(operands, i);
        Object node = own_node(self, x);
        key[i + 3] = node ? node : is_setting(x) ? x : NULL;
    }
    Object known = look_up(OWN(self, table), key, 3 + LENGTH(operands));
    if (!known) return NULL;
    Object logs[] = {OWN(self, nodes), OWN(self, checks), OWN(self, arrays), OWN(self, numbers)};
    for (int i = 0; i < 4; i++)
        if (LENGTH(ITEM(known, i + 1)) && !extend(logs[i], ITEM(known, i + 1))) return NULL;
    return box(globals, (Object[]){self, ITEM(known, 0)});
}

FAST_PATH(nodes_of, "GraphBuilder.nodes_of") {
    Object held = OWN(args[0], held);
    OWNED nodes = held && is_list(args[1]) ? PyList_New(0) : NULL;
    if (!nodes) return NULL;
    EACH(i, args[1]) {
        Object node = own_node(args[0], ITEM(args[1], i));
        if (node && !IS_EXACTLY(node, IMPORTED(compiler.graph, Node))) return NULL;
        OWNED id = node ? NULL : PyLong_FromVoidPtr(ITEM(args[1], i));
        if (!append(nodes, node ? node : find(held, id))) return NULL;
    }
    return Py_NewRef(nodes);
}

FAST_PATH(call_pure_in_stretch, "StretchBuilder.call_pure") {
    if (!is_few(args[2]) || !is_open(args[0])) return NULL;
    const int is_in = carry_in(args[0], PySequence_Fast_ITEMS(args[2]), LENGTH(args[2]));
    return is_in ? call_pure(globals, args) : NULL;
}

FAST_PATH(apply_in_stretch, "StretchBuilder.apply") { return apply(globals, args); }
FAST_PATH(nodes_of_in_stretch, "StretchBuilder.nodes_of") { return nodes_of(globals, args); }

FAST_PATH(add_input, "GraphBuilder.add_input") {
    Object arrays = OWN(args[0], arrays);
    if (!PyArray_CheckExact(args[1]) || !is_list(arrays)) return NULL;
    Object node = input_node(OWN(args[0], table), LENGTH(arrays), (Array)args[1]);
    if (PyErr_Occurred() || !append(arrays, args[1])) return NULL;
    OWNED ordinal = node ? NULL : PyLong_FromSsize_t(LENGTH(arrays) - 1);
    return node ? Py_NewRef(node) : CALL_METHOD(input_node, args[0], ordinal);
}

FAST_PATH(hold, "Recording.hold") {
    Object held = OWN(args[0], held);
    OWNED id = held ? PyLong_FromVoidPtr(args[1]) : NULL;
    OWNED node = Py_XNewRef(find(held, id));
    if (node || !id) return Py_XNewRef(node);
    node = add_input(globals, args);
    return store(held, id, node) ? Py_NewRef(node) : NULL;
}

FAST_PATH(lend, "Recording.lend") {
    if (!PyArray_CheckExact(args[1]) || !PyArray_ISNUMBER((Array)args[1])) return NULL;
    Object sources = OWN(args[0], sources);
    OWNED id = sources ? PyLong_FromVoidPtr(args[1]) : NULL;
    OWNED source = Py_XNewRef(find(sources, id));
    if (source || !id) return Py_XNewRef(source);
    OWNED node = hold(globals, args);
    source = node ? new_box(args[1], node, args[0]) : NULL;
    return store(sources, id, source) ? Py_NewRef(source) : NULL;
}

FAST_PATH(is_source, "Recording.is_source") {
    return ((Box)args[1])->inner == Py_None ? Py_NewRef(Py_False) : NULL;
}

/* The node of `x`, if it is the builder's own and of this stretch. */
static Object recent_node(Object self, Object x) {
    Object node = own_node(self, x);
    return node && IS_EXACTLY(node, IMPORTED(compiler.graph, Node)) ? node : NULL;
}

FAST_PATH(is_argument, "Recording.is_argument") {
    Object node = recent_node(args[0], args[1]), made_by = node ? NODE(node, primitive) : NULL;
    const int is_computed = made_by && made_by != IMPORTED(compiler.graph, watched) &&
                            !IS_A(made_by, IMPORTED(compiler.graph, Input));
    return is_computed ? Py_NewRef(Py_False) : NULL;
}

FAST_PATH(place_of, "Carrier.place_of") {
    Object node = recent_node(args[0], args[1]), layouts = node ? OWN(args[0], layouts) : NULL;
    OWNED fields = layouts ? Py_BuildValue("((OO))", layouts, node) : NULL;
    return fields ? PyTuple_Type.tp_new((PyTypeObject *)GLOBAL(Place), fields, NULL) : NULL;
}

FAST_PATH(refuse_store, "Recording.refuse_store") {
    if (!own_node(args[0], args[1]) || !own_node(args[0], args[2])) return NULL;
    Object old = NODE(((Box)args[1])->node, live), new = NODE(((Box)args[2])->node, live);
    const int adds_none = old && new && (old == new || !PyObject_IsTrue(new));
    return adds_none ? Py_NewRef(Py_None) : NULL;
}

FAST_PATH(rebind, "Recording.rebind") {
    Box box = (Box)args[1];
    Object node = own_node(args[0], args[2]);
    if (!node || !own_node(args[0], args[1]) || box->inner != Py_None || !is_open(args[0]) ||
        !append_weakly(OWN(args[0], boxes), args[1]))
        return NULL;
    Py_SETREF(box->node, Py_NewRef(node));
    Py_RETURN_NONE;
}

FAST_PATH(unresolved, "StretchBuilder._unresolved") {
    OWNED references = GET(args[0], boxes);
    OWNED found = is_list(references) ? PyDict_New() : NULL;
    if (!found) return NULL;
    EACH(i, references) {
        OWNED x = Py_XNewRef(referent(ITEM(references, i)));
        if (!x || ((Box)x)->trace_ != args[0] || ((Box)x)->inner != Py_None) continue;
        OWNED id = PyLong_FromVoidPtr(x);
        if (!store(found, id, x)) return NULL;
    }
    return PyDict_Values(found);
}
