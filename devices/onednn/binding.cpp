// oneDNN's C API for Python: memory descriptors, and primitives that run on Python buffers.
// It knows no op. Each `dnnl_<kind>_primitive_desc_create` becomes the function `<kind>`.

#include <oneapi/dnnl/dnnl.h>
#include <oneapi/dnnl/dnnl_debug.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

// From the OpenMP runtime that oneDNN uses; null if it uses none.
extern "C" __attribute__((weak, visibility("default"))) int omp_get_max_threads();
extern "C" __attribute__((weak, visibility("default"))) void omp_set_num_threads(int);

namespace py = pybind11;

namespace {

struct Error : std::runtime_error {
    using runtime_error::runtime_error;
};
struct Unimplemented : Error {
    using Error::Error;
};

void check(dnnl_status_t status, const std::string &what) {
    if (status == dnnl_success) return;
    if (status == dnnl_out_of_memory) throw std::bad_alloc();
    const std::string message = "oneDNN: " + what + ": " + dnnl_status2str(status);
    if (status == dnnl_unimplemented) throw Unimplemented(message);
    throw Error(message);
}

void require(bool condition, const std::string &message) {
    if (!condition) throw py::value_error(message);
}

template <class T>
using Owned = std::unique_ptr<T, dnnl_status_t (*)(T *)>;

dnnl_engine_t engine() {
    static const dnnl_engine_t cpu = [] {
        dnnl_engine_t made;
        check(dnnl_engine_create(&made, dnnl_cpu, 0), "engine");
        return made;
    }();
    return cpu;
}

// A stretch of oneDNN's work: without the GIL, and on so many threads. Other libraries share the
// OpenMP runtime, so its setting is put back.
struct Working {
    py::gil_scoped_release released;
    const int before = omp_get_max_threads ? omp_get_max_threads() : 0;
    explicit Working(int threads) {
        if (before) omp_set_num_threads(threads);
    }
    ~Working() {
        if (before) omp_set_num_threads(before);
    }
};

struct Dims {
    dnnl_dims_t values = {};
    int rank = 0;
    explicit Dims(py::handle given) {
        require(py::len(given) <= DNNL_MAX_NDIMS, "oneDNN takes at most 12 axes");
        for (py::handle n : py::tuple(py::reinterpret_borrow<py::object>(given)))
            values[rank++] = n.cast<dnnl_dim_t>();
    }
};

struct Desc {
    Owned<dnnl_memory_desc> md;
    explicit Desc(dnnl_memory_desc_t owned) : md(owned, dnnl_memory_desc_destroy) {}

    // `layout` is a format tag, or strides in elements.
    static Desc make(py::handle shape, int dtype, py::handle layout) {
        const Dims dims(shape);
        const auto type = dnnl_data_type_t(dtype);
        dnnl_memory_desc_t md;
        if (py::isinstance<py::int_>(layout)) {
            const auto tag = dnnl_format_tag_t(layout.cast<int>());
            check(dnnl_memory_desc_create_with_tag(&md, dims.rank, dims.values, type, tag), "tag");
            return Desc(md);
        }
        const Dims strides(layout);
        require(strides.rank == dims.rank, "one stride for each axis");
        for (dnnl_dim_t stride : strides.values) require(stride >= 0, "a stride is negative");
        const auto create = dnnl_memory_desc_create_with_strides;
        check(create(&md, dims.rank, dims.values, type, strides.values), "strides");
        return Desc(md);
    }

    template <class T>
    T query(dnnl_query_t what) const {
        T result{};
        dnnl_memory_desc_query(md.get(), what, &result);  // a format without it leaves zero
        return result;
    }
    int rank() const { return query<int>(dnnl_query_ndims_s32); }
    const dnnl_dim_t *list(dnnl_query_t what) const { return query<const dnnl_dim_t *>(what); }
    int blocks() const { return query<int>(dnnl_query_inner_nblks_s32); }
    size_t itemsize() const {
        return dnnl_data_type_size(query<dnnl_data_type_t>(dnnl_query_data_type));
    }

    // The bytes that a primitive may touch. For strides with gaps, oneDNN's own figure also
    // counts the gap after the last element, which the owner of a slice need not have. A figure
    // above even that has extra data after the elements, and stands.
    size_t nbytes() const {
        const size_t whole = dnnl_memory_desc_get_size(md.get());
        const dnnl_dim_t *dims = list(dnnl_query_dims), *strides = list(dnnl_query_strides);
        if (!whole || !strides || blocks()) return whole;
        size_t last = 0, padded = 1;
        for (int i = 0; i < rank(); ++i) {
            last += (dims[i] - 1) * strides[i];
            if (dims[i] > 1) padded = std::max<size_t>(padded, dims[i] * strides[i]);
        }
        return whole > padded * itemsize() ? whole : (last + 1) * itemsize();
    }
};

// What every primitive takes by keyword.
struct Settings {
    Owned<dnnl_primitive_attr> attr{nullptr, dnnl_primitive_attr_destroy};
    std::map<int, int> masks;  // for each argument that holds scales or zero points, its axes
    int threads = 1;

    explicit Settings(const py::kwargs &given) {
        dnnl_primitive_attr_t made;
        check(dnnl_primitive_attr_create(&made), "attributes");
        attr.reset(made);
        // With a scratchpad for each call, any thread may run a primitive.
        check(dnnl_primitive_attr_set_scratchpad_mode(made, dnnl_scratchpad_mode_user), "mode");
        for (auto [key, value] : given) {
            const auto name = key.cast<std::string>();
            require(name == "threads" || name == "masks", "unknown setting " + name);
            if (name == "threads") threads = value.cast<int>();
            if (name == "masks")
                for (auto [arg, mask] : value.cast<py::dict>())
                    masks[arg.cast<int>()] = mask.cast<int>();
        }
        require(threads > 0, "threads must be positive");
        for (auto [arg, mask] : masks) {
            const auto set = arg & DNNL_ARG_ATTR_SCALES ? dnnl_primitive_attr_set_scales_mask
                                                        : dnnl_primitive_attr_set_zero_points_mask;
            check(set(made, subject(arg), mask), "mask");
        }
    }
    static int subject(int arg) {
        return arg & ~(DNNL_ARG_ATTR_SCALES | DNNL_ARG_ATTR_ZERO_POINTS);
    }
};

struct Primitive {
    std::string kind;
    Settings settings;
    Owned<dnnl_primitive_desc> pd{nullptr, dnnl_primitive_desc_destroy};

    Primitive(const char *kind, const py::kwargs &given) : kind(kind), settings(given) {}

    std::string implementation() const {
        const char *name;
        check(dnnl_primitive_desc_query(pd.get(), dnnl_query_impl_info_str, 0, &name), kind);
        return name;
    }

    // The memory that it expects for an argument; of rank 0 if it has no such argument.
    Desc desc(int arg) const {
        dnnl_memory_desc_t md;
        if (const auto found = settings.masks.find(arg); found != settings.masks.end()) {
            const Desc subject = desc(Settings::subject(arg));
            dnnl_dims_t count = {1};
            for (int i = 0; i < subject.rank(); ++i)
                if (found->second >> i & 1) count[0] *= subject.list(dnnl_query_dims)[i];
            const auto type = arg & DNNL_ARG_ATTR_SCALES ? dnnl_f32 : dnnl_s32;
            check(dnnl_memory_desc_create_with_tag(&md, 1, count, type, dnnl_a), kind);
        } else {
            const auto own = dnnl_primitive_desc_query_md(pd.get(), dnnl_query_exec_arg_md, arg);
            check(dnnl_memory_desc_clone(&md, own), kind);
        }
        return Desc(md);
    }

    bool writes(int arg) const {
        const bool forward = kind.find("backward") == std::string::npos;
        if (arg == DNNL_ARG_DST || arg == DNNL_ARG_WORKSPACE) return forward;
        if (arg == DNNL_ARG_MEAN || arg == DNNL_ARG_VARIANCE) {
            unsigned flags = 0;
            dnnl_primitive_desc_query(pd.get(), dnnl_query_flags, 0, &flags);
            return forward && !(flags & dnnl_use_global_stats);
        }
        return arg >= DNNL_ARG_DIFF_SRC && arg <= DNNL_ARG_DIFF_SHIFT && arg != DNNL_ARG_DIFF_DST;
    }

    // `buffers` has a contiguous buffer for each argument, starting at its first element.
    void execute(const py::dict &buffers) const {
        std::vector<py::buffer_info> held;  // an exported buffer cannot be resized or freed
        std::vector<Owned<dnnl_memory>> memories;
        std::vector<dnnl_exec_arg_t> args;
        const auto add = [&](int arg, const Desc &wanted, void *data) {
            dnnl_memory_t memory;
            check(dnnl_memory_create(&memory, wanted.md.get(), engine(), data), kind);
            memories.emplace_back(memory, dnnl_memory_destroy);
            args.push_back({arg, memory});
        };
        for (auto [key, value] : buffers) {
            const int arg = key.cast<int>();
            const Desc wanted = desc(arg);
            const std::string name = kind + ": argument " + std::to_string(arg);
            require(wanted.rank() > 0, name + " is not one of its own");
            const py::buffer_info &buffer = held.emplace_back(value.cast<py::buffer>().request());
            require(PyBuffer_IsContiguous(buffer.view(), 'C'), name + " is not contiguous");
            const size_t size = buffer.size * buffer.itemsize, needed = wanted.nbytes();
            require(size >= needed, name + " has " + std::to_string(size) + " bytes, and needs " +
                                        std::to_string(needed));
            require(uintptr_t(buffer.ptr) % wanted.itemsize() == 0, name + " is misaligned");
            require(!(buffer.readonly && writes(arg)), name + " is an output, but is read-only");
            add(arg, wanted, buffer.ptr);
        }
        const Working working(settings.threads);
        if (const Desc scratchpad = desc(DNNL_ARG_SCRATCHPAD); scratchpad.rank())
            add(DNNL_ARG_SCRATCHPAD, scratchpad, DNNL_MEMORY_ALLOCATE);
        dnnl_primitive_t primitive;  // generated on first use, then from the primitive cache
        check(dnnl_primitive_create(&primitive, pd.get()), kind);
        const Owned<dnnl_primitive> primitive_owner(primitive, dnnl_primitive_destroy);
        dnnl_stream_t stream;
        check(dnnl_stream_create(&stream, engine(), dnnl_stream_default_flags), "stream");
        const Owned<dnnl_stream> stream_owner(stream, dnnl_stream_destroy);
        check(dnnl_primitive_execute(primitive, stream, int(args.size()), args.data()), kind);
        check(dnnl_stream_wait(stream), kind);
    }
};

// The Python arguments of a call, taken one by one as the C parameter types ask for them.
struct Call {
    const py::args &given;
    const Settings &settings;
    size_t taken = 0;
    std::vector<std::unique_ptr<Dims>> dims;

    py::object next() {
        if (taken == given.size()) throw py::type_error("too few arguments");
        return given[taken++];
    }
    template <class T>
    T take() {
        if constexpr (std::is_same_v<T, dnnl_engine_t>) return engine();
        else if constexpr (std::is_same_v<T, const_dnnl_primitive_attr_t>)
            return settings.attr.get();
        else if constexpr (std::is_same_v<T, const float *>) return nullptr;  // resampling factors
        else if constexpr (std::is_same_v<T, const_dnnl_memory_desc_t>) {
            const py::object value = next();
            return value.is_none() ? nullptr : value.cast<const Desc &>().md.get();
        } else if constexpr (std::is_same_v<T, const_dnnl_primitive_desc_t>)
            return next().cast<const Primitive &>().pd.get();
        else if constexpr (std::is_same_v<T, const dnnl_dim_t *>)
            return dims.emplace_back(std::make_unique<Dims>(next()))->values;
        else if constexpr (std::is_enum_v<T>) return T(next().cast<int>());
        else return next().cast<T>();
    }
    std::vector<const_dnnl_memory_desc_t> descs() {
        std::vector<const_dnnl_memory_desc_t> all;
        for (py::handle item : next().cast<py::list>())
            all.push_back(item.cast<const Desc &>().md.get());
        return all;
    }
};

using Create = std::function<dnnl_status_t(dnnl_primitive_desc_t *)>;

void define(py::module_ &m, const char *kind, std::function<Create(Call &)> bind) {
    m.def(kind, [kind, bind](const py::args &given, const py::kwargs &settings) {
        Primitive primitive(kind, settings);
        Call call{given, primitive.settings};
        const Create create = bind(call);
        if (call.taken != given.size()) throw py::type_error("too many arguments");
        const Working working(primitive.settings.threads);
        dnnl_primitive_desc_t pd;
        check(create(&pd), kind);
        primitive.pd.reset(pd);
        return primitive;
    });
}

// The function takes the C parameters in their order, less the engine and the attributes.
template <class... T>
void define(py::module_ &m, const char *kind,
            dnnl_status_t (*create)(dnnl_primitive_desc_t *, T...)) {
    define(m, kind, [create](Call &call) -> Create {
        struct Bound {
            Create create;
            Bound(dnnl_status_t (*f)(dnnl_primitive_desc_t *, T...), T... values)
                : create([=](dnnl_primitive_desc_t *pd) { return f(pd, values...); }) {}
        };
        return Bound{create, call.take<T>()...}.create;  // braces evaluate left to right
    });
}

Create concat(Call &call) {  // (dst, axis, sources)
    const auto dst = call.take<const_dnnl_memory_desc_t>();
    const int axis = call.take<int>();
    return [=, sources = call.descs(), attr = call.settings.attr.get()](dnnl_primitive_desc_t *pd) {
        return dnnl_concat_primitive_desc_create(pd, engine(), dst, int(sources.size()), axis,
                                                 sources.data(), attr);
    };
}

Create sum(Call &call) {  // (dst, scales, sources)
    const auto dst = call.take<const_dnnl_memory_desc_t>();
    std::vector<float> scales;
    for (py::handle scale : call.next()) scales.push_back(scale.cast<float>());
    const auto sources = call.descs();
    require(scales.size() == sources.size(), "sum: one scale for each source");
    return [=, attr = call.settings.attr.get()](dnnl_primitive_desc_t *pd) {
        return dnnl_sum_primitive_desc_create(pd, engine(), dst, int(sources.size()), scales.data(),
                                              sources.data(), attr);
    };
}

}  // namespace

PYBIND11_MODULE(_binding, m) {
    const auto &error = py::register_local_exception<Error>(m, "Error", PyExc_RuntimeError);
    py::register_local_exception<Unimplemented>(m, "Unimplemented", error.ptr());

    py::class_<Desc>(m, "Desc", py::module_local())
        .def(py::init(&Desc::make))
        .def_property_readonly("nbytes", &Desc::nbytes)
        .def_property_readonly("blocks", &Desc::blocks)
        .def_property_readonly("rank", &Desc::rank)
        .def("__eq__", [](const Desc &a, const Desc &b) {
            return bool(dnnl_memory_desc_equal(a.md.get(), b.md.get()));
        }, py::is_operator());
    py::class_<Primitive>(m, "Primitive", py::module_local())
        .def_readonly("kind", &Primitive::kind)
        .def_property_readonly("implementation", &Primitive::implementation)
        .def("desc", &Primitive::desc)
        .def("writes", &Primitive::writes)
        .def("execute", &Primitive::execute);

    m.def("isa", [] { return dnnl_cpu_isa2str(dnnl_get_effective_cpu_isa()); });
    m.def("version", [] {
        const dnnl_version_t *version = dnnl_version();
        return py::make_tuple(version->major, version->minor, version->patch);
    });

#define ONE(kind) define(m, #kind, dnnl_##kind##_primitive_desc_create);
#define TWO(kind) ONE(kind##_forward) ONE(kind##_backward)
#define THREE(kind) ONE(kind##_forward) ONE(kind##_backward_data) ONE(kind##_backward_weights)
    ONE(reorder) ONE(binary) ONE(reduction) ONE(matmul)
    TWO(eltwise) TWO(softmax) TWO(pooling) TWO(resampling)
    TWO(batch_normalization) TWO(layer_normalization)
    THREE(convolution) THREE(deconvolution) THREE(inner_product)
    define(m, "concat", concat);
    define(m, "sum", sum);

    // Constants, under their C names without the prefix. Their values differ between versions.
#define C(name) m.attr(#name) = int(dnnl_##name);
#define ARG(name) m.attr("ARG_" #name) = DNNL_ARG_##name;
    C(f32) C(bf16) C(f16) C(s32) C(s8) C(u8)
    C(format_tag_any) C(aBcd8b) C(aBcd16b) C(aBcde8b) C(aBcde16b)
    C(forward_training) C(forward_inference) C(backward) C(backward_data)
    C(use_global_stats) C(use_scale) C(use_shift) C(fuse_norm_relu)
    C(eltwise_relu) C(eltwise_tanh) C(eltwise_elu) C(eltwise_square) C(eltwise_abs)
    C(eltwise_sqrt) C(eltwise_linear) C(eltwise_soft_relu) C(eltwise_hardsigmoid)
    C(eltwise_logistic) C(eltwise_exp) C(eltwise_gelu_tanh) C(eltwise_gelu_erf) C(eltwise_swish)
    C(eltwise_log) C(eltwise_clip) C(eltwise_pow) C(eltwise_round) C(eltwise_mish)
    C(eltwise_hardswish)
    C(binary_add) C(binary_sub) C(binary_mul) C(binary_div) C(binary_max) C(binary_min)
    C(binary_eq) C(binary_lt) C(binary_le)
    C(reduction_sum) C(reduction_mean) C(reduction_mul) C(reduction_max) C(reduction_min)
    C(softmax_accurate) C(softmax_log) C(resampling_nearest) C(resampling_linear)
    C(pooling_max) C(pooling_avg_include_padding) C(pooling_avg_exclude_padding)
    C(convolution_direct) C(deconvolution_direct)
    ARG(SRC) ARG(SRC_1) ARG(DST) ARG(WEIGHTS) ARG(BIAS) ARG(MEAN) ARG(VARIANCE) ARG(SCALE)
    ARG(SHIFT) ARG(WORKSPACE) ARG(DIFF_SRC) ARG(DIFF_DST) ARG(DIFF_WEIGHTS) ARG(DIFF_BIAS)
    ARG(DIFF_SCALE) ARG(DIFF_SHIFT) ARG(MULTIPLE_SRC) ARG(ATTR_SCALES) ARG(ATTR_ZERO_POINTS)
}
