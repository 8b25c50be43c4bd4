"""The modules of `horovod.common` that scripts import, holding horosign's own objects."""
