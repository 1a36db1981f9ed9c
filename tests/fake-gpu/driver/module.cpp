// Modules and launches. The image is only checked: what runs is the host's build of the same source.
#include "control.h"
#include "driver/call.hpp"
#include "driver/machine.hpp"
#include "driver/stream.hpp"
#include "processor/grid.hpp"

#include <cstring>

namespace fake_gpu
{

struct FatBinaryHeader {
    uint32_t magic;
    uint16_t version;
    uint16_t header_bytes;
    uint64_t body_bytes;
};

struct FatBinaryEntry {
    enum Kind : uint16_t { ptx = 1, machine_code = 2 };

    Kind kind;
    uint16_t version;
    uint32_t header_bytes;
    uint64_t body_bytes;
    uint32_t unused[3];
    int32_t capability;
};

struct Function {
    Handle module;
    const Kernel *kernel;
    unsigned shared_bytes = default_shared_bytes; // the most dynamic ones
};

static auto &functions = immortal<std::map<Handle, Function>>();
static Handle last_function = 0xF0000000;
static unsigned largest_grid;
static auto &launches = immortal<std::map<const Kernel *, unsigned long>>();

struct Module : Object {
    Module() : Object("module")
    {
    }

    void on_release() override
    {
        for (const auto &[kernel, function] : handles)
            functions.erase(function);
    }

    std::map<const Kernel *, Handle> handles;
};

static bool suits_device(const FatBinaryEntry &entry)
{
    const bool is_same_family = entry.capability / 10 == machine.capability / 10;
    return entry.capability <= machine.capability &&
           (entry.kind == FatBinaryEntry::ptx ||
            (entry.kind == FatBinaryEntry::machine_code && is_same_family));
}

static void check_image(const char *image)
{
    require_value(image && as_address(image) % 8 == 0, "the image is null, or not aligned to 8 bytes");
    FatBinaryHeader header{};
    memcpy(&header.magic, image, sizeof header.magic);
    require(header.magic == 0xBA55ED50, CUDA_ERROR_INVALID_IMAGE, "the image is not a fat binary");
    memcpy(&header, image, sizeof header);

    bool has_code = false;
    for (uint64_t offset = 0; offset < header.body_bytes;) {
        FatBinaryEntry entry{};
        memcpy(&entry, image + header.header_bytes + offset, sizeof entry);
        offset += entry.header_bytes + entry.body_bytes;
        require(entry.header_bytes >= sizeof entry && offset <= header.body_bytes, CUDA_ERROR_INVALID_IMAGE,
                "the fat binary is damaged");
        has_code |= suits_device(entry);
    }
    if (!has_code)
        refuse(CUDA_ERROR_NO_BINARY_FOR_GPU);
}

static std::shared_ptr<Module> current_module(Handle handle)
{
    auto module = find<Module>(handle);
    module->require_current();
    return module;
}

static Function &current_function(CUfunction handle)
{
    const auto found = functions.find(as_address(handle));
    require(found != functions.end(), CUDA_ERROR_INVALID_HANDLE, "that is not a loaded function");
    current_module(found->second.module);
    return found->second;
}

static void check_shape(const Launch &launch)
{
    const uint3 &grid = launch.grid, &block = launch.block;
    require_value(grid.x && grid.y && grid.z && block.x && block.y && block.z, "a dimension is zero");
    require_value(grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535, "the grid is too large");
    require_value(block.x <= 1024 && block.y <= 1024 && block.z <= 64, "the block is too large");
    require_value(volume(block) <= launch.kernel->most_threads, "the block exceeds the launch bounds");
}

static void copy_parameters(Launch &launch, void **parameters)
{
    const std::vector<size_t> &sizes = launch.kernel->parameter_sizes;
    for (size_t index = 0; index < sizes.size(); index++) {
        if (!parameters || !parameters[index])
            misuse(CUDA_ERROR_INVALID_VALUE, "a kernel parameter is missing");
        const auto *first = static_cast<const char *>(parameters[index]);
        launch.parameters.emplace_back(first, first + sizes[index]);
    }
}

static void launch_kernel(const CUlaunchConfig &config, CUfunction handle, void **parameters, void **extra)
{
    const Function function = current_function(handle);
    require(!extra, CUDA_ERROR_NOT_SUPPORTED, "the stand-in has no `extra`");
    require_value(config.sharedMemBytes <= function.shared_bytes,
                  "the function has asked for less shared memory");
    Launch launch{function.kernel,
                  {config.gridDimX, config.gridDimY, config.gridDimZ},
                  {config.blockDimX, config.blockDimY, config.blockDimZ},
                  config.sharedMemBytes,
                  {}};
    check_shape(launch);
    copy_parameters(launch, parameters);

    const auto step = [launch, function, &context = current_context()] {
        require(object_if_any(function.module) != nullptr, CUDA_ERROR_LAUNCH_FAILED,
                "its module was unloaded before it ran");
        run_grid(context, launch);
        return true;
    };
    submit(*current_stream(config.hStream), {function.kernel->name, step});
    launches[function.kernel]++;
    largest_grid = std::max<uint64_t>(largest_grid, std::min<uint64_t>(volume(launch.grid), UINT32_MAX));
}

} // namespace fake_gpu

using namespace fake_gpu;

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    return call(__func__, in_context | unsafe, [&] {
        CUmodule &result = output(module);
        check_image(static_cast<const char *>(image));
        hand_out(result, *create<Module>());
    });
}

CUresult cuModuleUnload(CUmodule module)
{
    return call(__func__, in_context | unsafe | releases,
                [&] { release(*current_module(as_address(module))); });
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module_handle, const char *name)
{
    return call(__func__, in_context, [&] {
        const auto module = current_module(as_address(module_handle));
        const Kernel *kernel = name ? find_kernel(name) : nullptr;
        if (!kernel)
            misuse(CUDA_ERROR_NOT_FOUND, "the kernel is not listed in any of processor/*_kernels.cu");
        Handle &handle = module->handles[kernel];
        if (!handle)
            functions[handle = ++last_function] = {module->handle, kernel};
        output(function) = static_cast<CUfunction>(as_pointer(handle));
    });
}

#if CUDA_VERSION >= 12040
CUresult cuFuncLoad(CUfunction function)
{
    return call(__func__, in_context, [&] { current_function(function); });
}
#endif

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value)
{
    return call(__func__, in_context, [&] {
        Function &function = current_function(handle);
        require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_NOT_SUPPORTED,
                "the stand-in sets only a function's dynamic shared memory");
        require_value(value >= 0 && value <= shared_bytes_on_request(), "the device has less shared memory");
        function.shared_bytes = value;
    });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra)
{
    const CUlaunchConfig config{grid_x,  grid_y,       grid_z, block_x, block_y,
                                block_z, shared_bytes, stream, nullptr, 0};
    return call(__func__, in_context, [&] { launch_kernel(config, handle, parameters, extra); });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction handle, void **parameters, void **extra)
{
    return call(__func__, in_context, [&] {
        require_value(config, "the configuration is null");
        for (unsigned index = 0; index < config->numAttrs; index++)
            require(config->attrs[index].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                        machine.capability >= 90,
                    CUDA_ERROR_NOT_SUPPORTED, "the only attribute is an early start, from capability 9.0 on");
        launch_kernel(*config, handle, parameters, extra);
    });
}

unsigned long fake_gpu_launches(const char *kernel)
{
    const std::lock_guard<std::mutex> held(driver_lock);
    return std::exchange(launches[find_kernel(kernel)], 0);
}

unsigned fake_gpu_largest_grid()
{
    const std::lock_guard<std::mutex> held(driver_lock);
    return std::exchange(largest_grid, 0);
}
