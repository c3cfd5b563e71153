/* indexing/views.py, for an array whose living views are all slices of it. */

/* A Links, whose slots are in alphabetical order too. */
typedef struct {
    PyObject head;
    Object children, doubt, exports, is_array, is_dense, is_ordered, last_move, parent, probe,
        small_writes, strides, view;
} *Links;

static Links new_links(Object parent, Object view, Object probe) {
    PyTypeObject *type = (PyTypeObject *)IMPORTED(indexing.views, Links);
    OWNED children = PyList_New(0);
    Links links = children ? (Links)type->tp_alloc(type, 0) : NULL;
    if (!links) return NULL;
    links->children = Py_NewRef(children), links->exports = PyTuple_New(0);
    links->parent = Py_NewRef(parent), links->view = Py_NewRef(view);
    links->probe = Py_NewRef(probe), links->is_array = PyBool_FromLong(parent != Py_None);
    links->is_dense = Py_NewRef(Py_False), links->is_ordered = Py_NewRef(Py_False);
    links->doubt = Py_NewRef(Py_None), links->last_move = Py_NewRef(Py_None);
    links->strides = Py_NewRef(Py_None), links->small_writes = PyLong_FromLong(0);
    return links;
}

static Links links_in(Object box) {
    return ((Box)box)->links == Py_None ? NULL : (Links)((Box)box)->links;
}

static Links links_of(Object box) {
    Links made = links_in(box) ? NULL : new_links(Py_None, Py_None, Py_None);
    if (made) Py_SETREF(((Box)box)->links, (Object)made);
    return links_in(box);
}

FAST_PATH(links_of_box, "links_of") {
    return is_box(args[0]) ? Py_XNewRef(links_of(args[0])) : NULL;
}

static int is_pending(Object x) {
    return is_box(x) && IS_A(((Box)x)->trace_, IMPORTED(indexing.write_log, Pending));
}

FAST_PATH(view_of, "view_of") {
    Object x = args[0], view = args[1];
    if (!is_traced(x) || !IS_A(view, IMPORTED(core.primitive, Primitive)) ||
        IS_EXACTLY(((Box)x)->trace_, IMPORTED(indexing.views, _Stale)) || ndim_of(x) < 1)
        return NULL;
    OWNED result = applied(view, x);
    if (!result || result == x || !is_box(result)) return Py_XNewRef(result);
    Links links = new_links(x, view, args[2]), theirs = links_of(x);
    if (links) Py_SETREF(((Box)result)->links, (Object)links);
    return links && theirs && append_weakly(theirs->children, result) ? Py_NewRef(result) : NULL;
}

FAST_PATH(assign_slice, "assign_slice") {
    Object box = args[0], target = args[1], values = args[2];
    if (!is_traced(box)) return NULL;
    Links links = links_in(box), theirs = is_box(values) ? links_in(values) : NULL;
    if (links && theirs && theirs->parent == box) {
        if (theirs->view != target || links->strides == Py_None) return NULL;
        Object move = PyTuple_Pack(2, target, target);
        if (!move) return NULL;
        Py_SETREF(links->last_move, move);
        Py_RETURN_NONE;
    }
    if (links) Py_SETREF(links->last_move, Py_NewRef(Py_None));
    return CALL(GLOBAL(assign), box, values, target);
}

static int is_sure(Links links) { return links->probe == Py_None && links->doubt == Py_None; }

static int has_children(Links links) {
    EACH(i, links->children)
        if (referent(ITEM(links->children, i))) return 1;
    return 0;
}

/* As `living_views`, but it declines unless the family is a simple one. */
static Object living_slices(Object owner) {
    Links links = links_in(owner);
    OWNED views = PyList_New(0);
    if (!links || !views) return Py_XNewRef(views);
    if (links->parent != Py_None || !is_sure(links)) return NULL;
    EACH(i, links->exports)
        if (referent(ITEM(links->exports, i))) return NULL;
    forget_dead(links->children);
    EACH(i, links->children) {
        Object child = referent(ITEM(links->children, i));
        Links own = child ? links_in(child) : NULL;
        const int is_simple = own && own->parent == owner && is_sure(own) && !has_children(own) &&
                              IS_EXACTLY(own->view, SLICE);
        if (!is_simple || !append(views, child)) return NULL;
    }
    return Py_NewRef(views);
}

static Object written(Object globals, Object owner, Object view, Object new) {
    if (view == Py_None) return CALL(GLOBAL(laid_out_like), new, owner);
    OWNED entries = GET(view, index);
    struct index index;
    if (!read_index(entries, &index)) return CALL_METHOD(write_back, view, owner, new);
    OWNED setter = primitive_at(IMPORTED(ops.shapes, SetSlice), &index);
    return apply_by(owner, setter, (Object[]){owner, new}, 2);
}

static int rebind_box(Object box, Object new) {
    OWNED trace = Py_NewRef(((Box)box)->trace_);
    return is_done(CALL_METHOD(rebind, trace, box, new));
}

/* As `_remember_strides`. */
static int remember_strides(Object globals, Object owner) {
    if (links_in(owner) && links_in(owner)->strides != Py_None) return 1;
    OWNED trace = Py_NewRef(((Box)owner)->trace_);
    if (!node_in(owner) || !is_open(trace) || ndim_of(owner) < 1)
        return is_done(CALL(GLOBAL(_remember_strides), owner));
    OWNED partial = GET(GLOBAL(functools), partial);
    OWNED laid_out = GET(trace, laid_out);
    OWNED place = CALL_METHOD(place_of, trace, owner);
    OWNED strides = CALL(partial, laid_out, place);
    OWNED is_argument = CALL_METHOD(is_argument, trace, owner);
    Links links = is_argument ? links_of(owner) : NULL;
    if (!links) return 0;
    Py_SETREF(links->strides, Py_NewRef(strides));
    if (is_argument == Py_True) Py_SETREF(links->is_ordered, Py_NewRef(Py_True));
    return 1;
}

/* As `_Write.commit`. */
static Object commit(Object globals, Object owner, Object views, Object view, Object new) {
    if (!remember_strides(globals, owner)) return NULL;
    OWNED waits = view == Py_None ? Py_NewRef(Py_False) : CALL(GLOBAL(defer), owner, view, new);
    if (waits == Py_True)
        return LENGTH(views) ? CALL(GLOBAL(_leave_stale), owner, views) : Py_NewRef(Py_None);
    OWNED whole = waits ? written(globals, owner, view, new) : NULL;
    if (!rebind_box(owner, whole)) return NULL;
    EACH(i, views) {
        OWNED part = applied(links_in(ITEM(views, i))->view, owner);
        if (!rebind_box(ITEM(views, i), part)) return NULL;
    }
    Py_RETURN_NONE;
}

FAST_PATH(assign, "assign") {
    Object box = args[0], new = args[1], view = args[2];
    if (!is_traced(box) || (view != Py_None && !IS_EXACTLY(view, SLICE)) || is_pending(new))
        return NULL;
    Links links = links_in(box);
    const int is_view = links && links->parent != Py_None;
    if (is_view && !(is_sure(links) && IS_EXACTLY(links->view, SLICE))) return NULL;
    OWNED owner = Py_NewRef(is_view ? links->parent : box);
    OWNED views = living_slices(owner);
    if (!views) return NULL;
    OWNED place = !is_view          ? Py_NewRef(view)
                  : view == Py_None ? Py_NewRef(links->view)
                                    : CALL(GLOBAL(_then), links->view, view);
    if (!place || (is_view && place == Py_None)) return NULL;
    OWNED is_source = CALL_METHOD(is_source, ((Box)owner)->trace_, owner);
    if (is_source != Py_False || !is_done(CALL_METHOD(refuse_store, ((Box)box)->trace_, box, new)))
        return NULL;
    return commit(globals, owner, views, place, new);
}
