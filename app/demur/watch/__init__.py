"""`demur watch`: a client that feeds a service from a folder, a bucket or a DICOM receiver."""
