/* kvtools._dlpack: opens and makes DLPack's capsules, which takes C. _dlpack.pyi describes the calls. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include "dlpack_abi.h"

#define MOST_AXES 64

static const char LEGACY[] = "dltensor";
static const char VERSIONED[] = "dltensor_versioned";

/* A consumer renames the capsule, and must then call the deleter itself. */
static void delete_unless_consumed(PyObject *capsule)
{
    PyObject *type;
    PyObject *value;
    PyObject *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (PyCapsule_IsValid(capsule, VERSIONED)) {
        struct dl_versioned *managed = PyCapsule_GetPointer(capsule, VERSIONED);
        if (managed->deleter)
            managed->deleter(managed);
    } else if (PyCapsule_IsValid(capsule, LEGACY)) {
        struct dl_legacy *managed = PyCapsule_GetPointer(capsule, LEGACY);
        if (managed->deleter)
            managed->deleter(managed);
    }
    PyErr_Restore(type, value, traceback);
}

static PyObject *tuple_of(const int64_t *numbers, int32_t count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int32_t i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(numbers[i]);
        if (!number || PyTuple_SetItem(tuple, i, number))
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* Takes over the reference to `keeper`. */
static PyObject *describe(PyObject *keeper, const struct dl_tensor *tensor, uint64_t flags)
{
    if (tensor->axes < 0 || tensor->axes > MOST_AXES || (tensor->axes && !tensor->shape)) {
        Py_DECREF(keeper);
        return PyErr_Format(PyExc_BufferError, "its shape is malformed");
    }
    unsigned long long address = tensor->data ? (uintptr_t)tensor->data + tensor->byte_offset : 0;
    PyObject *shape = tuple_of(tensor->shape, tensor->axes);
    PyObject *strides = tensor->strides ? tuple_of(tensor->strides, tensor->axes) : Py_NewRef(Py_None);
    return Py_BuildValue("NK(NN(iii)iiK)", keeper, address, shape, strides, tensor->code, tensor->bits,
                         tensor->lanes, tensor->device_type, tensor->device_id, (unsigned long long)flags);
}

static PyObject *describe_versioned(PyObject *keeper, const struct dl_versioned *managed)
{
    unsigned major = managed->version.major;
    if (major == DL_MAJOR)
        return describe(keeper, &managed->tensor, managed->flags);
    Py_DECREF(keeper);
    return PyErr_Format(PyExc_BufferError, "it is of DLPack %u, and only %d is known", major, DL_MAJOR);
}

static PyObject *consume(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    int is_versioned = PyCapsule_IsValid(capsule, VERSIONED);
    if (!is_versioned && !PyCapsule_IsValid(capsule, LEGACY))
        return PyErr_Format(PyExc_BufferError, "it is no DLPack capsule, or one that has been used");

    const char *name = is_versioned ? VERSIONED : LEGACY;
    void *managed = PyCapsule_GetPointer(capsule, name);
    PyObject *keeper = PyCapsule_New(managed, name, delete_unless_consumed);
    if (!keeper)
        return NULL;
    PyCapsule_SetName(capsule, is_versioned ? "used_dltensor_versioned" : "used_dltensor");
    return is_versioned ? describe_versioned(keeper, managed)
                        : describe(keeper, &((struct dl_legacy *)managed)->tensor, 0);
}

static PyObject *exchange(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *capsule;
    PyObject *object;
    if (!PyArg_UnpackTuple(arguments, "exchange", 2, 2, &capsule, &object))
        return NULL;
    const char *name = "dlpack_exchange_api";
    const struct dl_exchange *table =
        PyCapsule_IsValid(capsule, name) ? PyCapsule_GetPointer(capsule, name) : NULL;
    while (table && table->version.major != DL_MAJOR)
        table = table->older;

    struct dl_versioned *managed;
    if (!table || table->export_without_ordering(object, &managed)) {
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    PyObject *keeper = PyCapsule_New(managed, VERSIONED, delete_unless_consumed);
    if (!keeper && managed->deleter)
        managed->deleter(managed);
    return keeper ? describe_versioned(keeper, managed) : NULL;
}

struct exported {
    struct dl_legacy legacy;
    struct dl_versioned versioned;
    PyObject *owner;
    int64_t numbers[]; /* the shape, and then the strides */
};

/* A consumer may call this from any thread, and even after the interpreter has gone. */
static void release(struct exported *exported)
{
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(exported->owner);
        PyGILState_Release(state);
    }
    free(exported);
}

static void release_legacy(struct dl_legacy *managed)
{
    release(managed->context);
}

static void release_versioned(struct dl_versioned *managed)
{
    release(managed->context);
}

static PyObject *wrap(struct exported *exported, const struct dl_tensor *tensor, uint64_t flags,
                      int is_versioned)
{
    exported->legacy = (struct dl_legacy){*tensor, exported, release_legacy};
    exported->versioned =
        (struct dl_versioned){{DL_MAJOR, DL_MINOR}, exported, release_versioned, flags, *tensor};
    PyObject *capsule = is_versioned ? PyCapsule_New(&exported->versioned, VERSIONED, delete_unless_consumed)
                                     : PyCapsule_New(&exported->legacy, LEGACY, delete_unless_consumed);
    if (!capsule)
        release(exported);
    return capsule;
}

static PyObject *produce(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *owner;
    PyObject *numbers;
    unsigned long long address;
    int is_read_only;
    int is_versioned;
    struct dl_tensor tensor = {0};
    if (!PyArg_ParseTuple(arguments, "OKO!(bbH)(ii)pp", &owner, &address, &PyTuple_Type, &numbers,
                          &tensor.code, &tensor.bits, &tensor.lanes, &tensor.device_type, &tensor.device_id,
                          &is_read_only, &is_versioned))
        return NULL;

    Py_ssize_t count = PyTuple_Size(numbers);
    struct exported *exported = malloc(sizeof *exported + (size_t)count * sizeof(int64_t));
    if (!exported)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++)
        exported->numbers[i] = PyLong_AsLongLong(PyTuple_GetItem(numbers, i));
    if (PyErr_Occurred()) {
        free(exported);
        return NULL;
    }
    exported->owner = Py_NewRef(owner);
    tensor.data = (void *)(uintptr_t)address;
    tensor.axes = (int32_t)(count / 2);
    tensor.shape = exported->numbers;
    tensor.strides = exported->numbers + tensor.axes;
    return wrap(exported, &tensor, is_read_only ? DL_READ_ONLY : 0, is_versioned);
}

static PyMethodDef calls[] = {
    {"consume", consume, METH_O, NULL},
    {"exchange", exchange, METH_VARARGS, NULL},
    {"produce", produce, METH_VARARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "kvtools._dlpack",
                                        .m_methods = calls};

PyMODINIT_FUNC PyInit__dlpack(void)
{
    return PyModuleDef_Init(&definition);
}
